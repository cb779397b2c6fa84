"""Brings the ranks' gradients together, and checks that their replicas stay equal."""
