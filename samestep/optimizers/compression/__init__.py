"""Tools for gradient compression: top-k, random sampling and bit packing."""

__all__: list[str] = []
