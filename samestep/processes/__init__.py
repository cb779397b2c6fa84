"""Starts other processes, and makes sure that they end."""
