"""The suite's tolerances and timeouts, which are looser for a wafer cluster alone."""

_WAFER = "cerebras"


def model_tolerance(backend_name: str) -> float:
    """For what has come through a model's matmuls, which a wafer computes in bfloat16."""
    return 5e-3 if backend_name == _WAFER else 1e-4


def default_timeout(backend_name: str, fused: bool) -> float:
    """Seconds for one check. A cluster queues, compiles, and may take an hour over an image."""
    return 3 * 3600 if backend_name == _WAFER else 600 if fused else 120
