"""Adapters that capture each kind of live object for a checkpoint, and load it again."""
