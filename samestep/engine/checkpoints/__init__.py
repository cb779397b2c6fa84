"""Turns live objects into checkpoints and state dicts, and fills them again."""
