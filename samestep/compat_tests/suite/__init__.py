"""The checks. Each runs on every rank of the backend under test."""
