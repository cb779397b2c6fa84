"""Has the offline tracer take every step of a loop, as it would with a cluster behind it.

The vendor's runner, closures, lowering and checks of the input are real. The values are not: each
tensor that a step sends is filled with that step's number, from 1. Nothing is contacted.
"""

import dataclasses
import itertools
from unittest import mock

import cerebras.pytorch as cstorch
import torch
from cerebras.appliance.appliance_manager import ApplianceManager
from cerebras.pytorch.utils.data.streamer.data_pipe import BlockValidator, SampleSpec, TensorNamer

from samestep.utils.rng import put_back


def several_steps(backend):
    """Change a `cerebras:validate` backend, for the rest of the process."""
    vendor, executor = cstorch.backend()._impl, cstorch.utils.data.DataExecutor
    start = vendor.on_run_start

    def as_on_a_cluster(function):
        def call(*args, **kwargs):
            with mock.patch.object(vendor, "validate_only", False):
                return function(*args, **kwargs)

        return call

    def sent(tensor):
        number = vendor.run_context.user_iteration
        return torch.full(tensor.shape, number, device="cpu").to(tensor.dtype)

    def start_with_the_workers():
        with put_back():
            stream(vendor.run_context.dataloader.input_fn, vendor.run_context.num_steps)
        start()

    def no_client(manager):
        raise AssertionError("The vendor asked for a cluster.")

    ApplianceManager.grpc_client = property(no_client)
    backend.capabilities = dataclasses.replace(backend.capabilities, numbers=True)
    vendor.run_step_closures = as_on_a_cluster(vendor.run_step_closures)
    vendor._get_cpu_tensor, vendor.on_run_start = sent, start_with_the_workers
    executor.__init__ = as_on_a_cluster(executor.__init__)  # which would allow only one step
    vendor.device.config.drop_data, vendor.device.config.enabled = False, True


def stream(make_loader, steps):
    """Pass a run's batches through the checks of the vendor's input pipeline."""
    blocks = list(itertools.islice(TensorNamer(cstorch.utils.data.DataLoader(make_loader)), steps))
    first = enumerate(blocks[0].items())
    spec = SampleSpec([SampleSpec.TensorSpec(name, x.dtype, x.shape, n) for n, (name, x) in first])
    list(BlockValidator(blocks, spec))
