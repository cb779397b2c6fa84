"""A first run on new hardware: `python -m tools.first_run`.

Only `trials` imports torch, in processes of its own, so that the report outlives any crash.
"""
