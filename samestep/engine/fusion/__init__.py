"""Runs a rule on many tensors in one call, through C that is generated from its traced graph."""
