"""Runs the suite on a backend's ranks, and reports on it."""
