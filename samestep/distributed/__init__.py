"""Collectives, and what is built from them alone. Nothing here knows a vendor."""
