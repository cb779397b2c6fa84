"""Runs of one optimizer on gradients chosen beforehand, and their right answers."""
