"""Makes an optimizer known to the suite for a while, without installing it."""

import contextlib

from samestep.compat_tests.workloads.recipes import RECIPES, Recipe


@contextlib.contextmanager
def registered(optimizer):
    """Gives the name under which it is registered."""
    RECIPES[optimizer.__name__] = Recipe(optimizer, 0.1)
    try:
        yield optimizer.__name__
    finally:
        del RECIPES[optimizer.__name__]
