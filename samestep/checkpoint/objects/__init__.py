"""Captures each kind of live object for a checkpoint, and fills it again."""
