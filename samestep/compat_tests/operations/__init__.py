"""`samestep conform --operations`: judges a backend on PyTorch's own operator samples."""
