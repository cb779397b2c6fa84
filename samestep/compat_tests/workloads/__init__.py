"""The digits, and how each optimizer trains on them."""
