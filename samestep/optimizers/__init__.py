"""The optimizers. These names are for optimizer authors, beside `samestep.Optimizer`."""

from samestep.engine.gradients.exchange import Exchange, Message
from samestep.engine.precision import norm
from samestep.engine.preconditioner import Preconditioner
from samestep.engine.rules.param_sets import ParamSetStep
from samestep.engine.rules.rule import Options, Rule

__all__ = ["Exchange", "Message", "Options", "ParamSetStep", "Preconditioner", "Rule", "norm"]
