"""Keeps modules importable by the paths that released pickles give them."""

import sys

from samestep.distributed import collectives
from samestep.engine import optimizer, released, rules

sys.modules |= {
    "samestep.backends.collectives": collectives,
    "samestep.backends.rules": rules,
    "samestep.optimizers.base": optimizer,
    "samestep.optimizers.rates": released,
}
