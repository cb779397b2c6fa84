"""What a training loop needs besides a step, written once above a backend's hooks.

`Backend` calls these modules, so they cannot import it. `interface.Runner` is what they need of it.
"""
