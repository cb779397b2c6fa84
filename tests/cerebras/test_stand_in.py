"""What the vendor is shown of an optimizer and of a model."""

import pickle

import torch
from torch import nn

import samestep as ss


class ReadOnlyDevice(nn.Sequential):
    @property
    def device(self):
        return self[0].weight.device


def train_then_drop_a_layer(backend):
    model = backend.prepare(ReadOnlyDevice(nn.Linear(2, 2), nn.Linear(2, 1)))
    assert type(model) is ReadOnlyDevice and model.device.type == backend.device.type
    groups = [{"params": layer.parameters()} for layer in model]
    optimizer = ss.Adam(groups, backend=backend)

    @backend.step
    def step(x):
        model(x).sum().backward()
        optimizer.step()
        model.zero_grad()

    for x in backend.batches([torch.ones(2, 2)]):
        step(x)
    optimizer.param_groups.pop(0)
    optimizer.preinitialize()
    return len(optimizer.state), backend.vendor_optimizer(optimizer).state_dict()["state"]


def test_the_vendor_gets_only_the_state_of_parameters_in_the_groups(cpu_mode):
    ((kept, shown),) = cpu_mode.run(train_then_drop_a_layer)
    assert kept == 4
    assert [state["exp_avg"].shape for state in shown.values()] == [(1, 2), (1,)]


def test_a_prepared_models_hook_keeps_its_pickled_path():
    assert callable(pickle.loads(b"csamestep.backends.cerebras\n_announce_model\n."))
