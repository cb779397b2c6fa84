"""Distributed K-FAC. `Layer`, `TransposedLayer` and `register_layer` teach it other modules."""

from samestep.optimizers.kfac.factory import add_kfac_arguments, get_optimizer
from samestep.optimizers.kfac.layers import Layer, TransposedLayer, register_layer
from samestep.optimizers.kfac.placement import CommMethod
from samestep.optimizers.kfac.preconditioner import KFAC
from samestep.optimizers.kfac.schedules import KFACParamScheduler

__all__ = [
    "KFAC",
    "CommMethod",
    "KFACParamScheduler",
    "Layer",
    "TransposedLayer",
    "add_kfac_arguments",
    "get_optimizer",
    "register_layer",
]
