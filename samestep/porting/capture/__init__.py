"""Traces an optimizer from every phase and down every branch, and merges the runs."""
