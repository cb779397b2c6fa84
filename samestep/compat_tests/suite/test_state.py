"""All state is declared, exists before the first step, and stays in the same tensors."""

import pytest
import torch

from samestep.compat_tests.suite.judging import assert_identical
from samestep.compat_tests.trials.fixed_gradients import FixedGradientRun
from samestep.compat_tests.trials.observing import observe


def test_built_as_declared(backend, trial):
    run = FixedGradientRun(backend, trial.weights(), lambda params: trial.build(params, backend))
    optimizer, sparse = run.optimizer, set()
    for group in optimizer.param_groups:
        for name, param in zip(group["param_names"], group["params"], strict=True):
            slots, state = list(optimizer.slots(param, group)), optimizer.state[param]
            declared = {"step", *(slot.name for slot in slots)}
            if param.element_size() == 2:
                declared.add("remainder")
                sparse.add("remainder")
            assert set(state) == declared, f"{name} has {sorted(state)}, not {sorted(declared)}"
            for slot in slots:
                found = state[slot.name]
                dtype = slot.dtype or torch.promote_types(param.dtype, torch.float32)
                shape = param.shape if slot.shape is None else slot.shape
                layout = found.dtype, found.shape, found.device
                assert layout == (dtype, shape, param.device), f"{slot.name} of {name} is {layout}"
                if slot.sparse:
                    sparse.add(slot.name)
    shared = sorted(optimizer.state_store.shared)
    declared = sorted(["updates", *(slot.name for slot in optimizer.shared_slots())])
    assert shared == declared, f"The shared state is {shared}, not {declared}"
    assert optimizer.step_config.fused or not trial.fused, "The constructor drops fused=True"
    named = optimizer.state_names_to_sparsify()
    assert sorted(named) == sorted(sparse), f"Masks would sparsify {named}, not {sorted(sparse)}"
    if backend.capabilities.numbers:
        assert_identical(run.weights(), trial.weights(), "The constructor changed a weight")


def test_steps_add_none(ranks, trial):
    for observed in ranks.once(observe, trial):
        built, final = observed.layouts
        changed = sorted(key for key in built | final if built.get(key) != final.get(key))
        assert not changed, f"Steps made, dropped or reshaped state: {', '.join(changed[:4])}"


@pytest.mark.needs("numbers")
def test_steps_replace_none(ranks, trial):
    for observed in ranks.once(observe, trial):
        assert not observed.replaced, f"Steps replaced state: {', '.join(observed.replaced[:4])}"
