"""The optimizers. These names are for optimizer authors, beside `samestep.Optimizer`."""

from samestep.engine.exchange import Exchange, Message
from samestep.engine.norms import norm
from samestep.engine.param_sets import ParamSetStep
from samestep.engine.preconditioner import Preconditioner
from samestep.engine.rules import Options, Rule

__all__ = ["Exchange", "Message", "Options", "ParamSetStep", "Preconditioner", "Rule", "norm"]
