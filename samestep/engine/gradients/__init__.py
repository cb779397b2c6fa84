"""Averages or exchanges gradients between ranks, and checks that their replicas stay equal."""
