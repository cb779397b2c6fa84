"""Makes an optimizer known to the suite for a while, without installing it."""

import contextlib
from unittest import mock

from samestep.compat_tests.workloads.recipes import RECIPES, Recipe


@contextlib.contextmanager
def registered(optimizer):
    """Gives the name under which it is registered."""
    with mock.patch.dict(RECIPES, {optimizer.__name__: Recipe(optimizer, 0.1)}):
        yield optimizer.__name__
