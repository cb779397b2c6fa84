"""Generates `strict`'s table of operators from the real vendors. Run it as a module."""
