"""Tensors that a step makes on the host."""

import torch

#: What `.device` gives for a host tensor on `strict`: equal to any CPU device, but not identical.
HOST_DEVICE = torch.device("cpu")
