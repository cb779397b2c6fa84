"""Runs a rule quickly on an eager device: small tensors joined, large ones sliced or compiled."""

__all__: list[str] = []
