"""The conformance suite and its workloads: one set of tests, the same on every backend."""

__all__: list[str] = []
