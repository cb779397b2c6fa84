"""Write a PyTorch optimizer once, and take the same step on every accelerator."""

from samestep._errors import CollectiveError, SetupError
from samestep._version import __version__
from samestep.backends import Backend
from samestep.backends.launch import launch
from samestep.backends.registry import add_arguments, get_backend
from samestep.optimizers import schedules
from samestep.optimizers.adam import Adam, AdamW
from samestep.optimizers.base import Optimizer
from samestep.optimizers.lars import LARS
from samestep.optimizers.sgd import SGD
from samestep.optimizers.sign_sgd import SignSGD
from samestep.state import Slot

__all__ = [
    "LARS",
    "SGD",
    "Adam",
    "AdamW",
    "Backend",
    "CollectiveError",
    "Optimizer",
    "SetupError",
    "SignSGD",
    "Slot",
    "__version__",
    "add_arguments",
    "get_backend",
    "launch",
    "schedules",
]
