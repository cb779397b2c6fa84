"""Cuts a capture into rules, and verifies them against the original."""
