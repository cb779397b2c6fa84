"""The XLA adapter."""
