"""What the backend makes of a device that offers next to nothing, or of none."""

import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import samestep as ss
from samestep.backends.torch_native import AcceleratorBackend, TorchTransport
from tests.accelerator import bare_device
from tests.ranks.bodies import on_ranks


@pytest.fixture(scope="module")
def pool(devices):
    return devices["bare"]


@on_ranks
def test_float64_is_probed(backend):
    assert backend.capabilities.float64
    bare_device.lacking.add(torch.float64)
    backend = ss.get_backend("accelerator")
    assert not backend.capabilities.float64
    model = backend.prepare(nn.Linear(2, 2))
    optimizer = ss.port(torch.optim.NAdam)(model.parameters(), backend=backend)
    model(backend.ones((1, 2))).sum().backward()
    optimizer.step()


@pytest.mark.parametrize("missing", ["_linalg_eigh", "linalg_inv_ex"])
@on_ranks
def test_decompositions_are_probed(backend, missing):
    assert backend.capabilities.decompositions
    bare_device.lacking.add(getattr(torch.ops.aten, missing))
    backend = ss.get_backend("accelerator")
    assert not backend.capabilities.decompositions
    model = backend.prepare(nn.Linear(2, 2))
    for given in (backend, None):
        with pytest.raises(ValueError, match="use_eigen_decomp=False"):
            ss.KFAC(model, backend=given)
    kfac = ss.KFAC(model, backend=backend, use_eigen_decomp=False)
    model(backend.ones((1, 2))).sum().backward()
    kfac.step()


@on_ranks
def test_probing_draws_no_random_number(backend):
    before = torch.get_rng_state()
    ss.get_backend("accelerator")
    assert torch.equal(before, torch.get_rng_state())


@on_ranks
def test_without_casting_rules_autocast_says_so_and_runs(backend):
    model = backend.prepare(nn.Linear(2, 2))
    with pytest.warns(UserWarning, match="no bfloat16"), backend.autocast():
        assert model(backend.ones((1, 2))).dtype == torch.float32


@on_ranks
def test_a_devices_own_generator_is_seeded_saved_and_loaded(backend, tmp_path):
    own = torch.Generator()
    functions = {
        "manual_seed_all": own.manual_seed,
        "get_rng_state": lambda device: own.get_state(),
        "set_rng_state": lambda state, device: own.set_state(state),
    }
    with mock.patch.multiple(torch.bare, create=True, **functions):
        backend.seed(7)
        ss.save(tmp_path, model=nn.Linear(1, 1), backend=backend)
        first = torch.rand(3, generator=own)
        ss.load(tmp_path, model=nn.Linear(1, 1), backend=backend)
    assert torch.equal(first, torch.rand(3, generator=own))
    assert torch.equal(first, torch.rand(3, generator=torch.Generator().manual_seed(7)))


@on_ranks
def test_with_no_name_it_stays_on_the_cpu_and_warns_once(backend):
    with mock.patch.dict(os.environ), warnings.catch_warnings(record=True) as heard:
        del os.environ["SAMESTEP_BACKEND"]
        warnings.simplefilter("always")
        ss.get_backend("cpu")
        assert not heard
        assert [ss.get_backend().name for _ in range(2)] == ["cpu", "cpu"]
    (warning,) = heard
    assert "bare" in str(warning.message) and "accelerator backend" in str(warning.message)
    assert warning.filename == __file__


@on_ranks
def test_an_optimizer_built_before_the_move_says_so(backend):
    model = nn.Linear(2, 2)
    optimizer = ss.SGD(model.parameters(), lr=0.1)
    backend.prepare(model)(backend.ones((1, 2))).sum().backward()
    with pytest.raises(RuntimeError, match="replaces its parameters"):
        optimizer.step()


@on_ranks
def test_several_ranks_need_the_devices_own_library(backend):
    with pytest.raises(ss.SetupError, match="no backend for bare"):
        ss.launch(print, "accelerator", ranks=2)
    launched = {"WORLD_SIZE": "2", "RANK": "1", "LOCAL_RANK": "1"}
    with mock.patch.dict(os.environ, launched), pytest.raises(ss.SetupError, match="no backend"):
        ss.get_backend("accelerator")
    with (
        mock.patch.dict(dist.Backend.backend_capability, bccl=["bare"]),
        pytest.raises(ss.SetupError, match="2 in all, but torch sees 1"),
    ):
        AcceleratorBackend.check_ranks(2)


def refuse_a_group_for_another_device(backend):
    with pytest.raises(ss.SetupError, match="cannot carry tensors on xpu"):
        TorchTransport(None, torch.device("xpu"), 1)


def test_the_users_own_group_must_carry_the_device(pools):
    pools("cpu", 2).run(refuse_a_group_for_another_device)
