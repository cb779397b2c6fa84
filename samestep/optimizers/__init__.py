"""The optimizers. These names are for optimizer authors, beside `samestep.Optimizer`."""

from samestep.engine.rules import Options, Rule, norm

__all__ = ["Options", "Rule", "norm"]
