"""Records one run of an optimizer's Python, on tensors and numbers that have no values."""
