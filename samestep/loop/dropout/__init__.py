"""Portable dropout: the same masks on every backend and number of ranks."""
