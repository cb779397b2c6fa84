"""What a TPU's compiler is told about precision. A CPU ignores it, so these read the HLO."""

import contextlib
import re

import pytest
import torch
import torch.nn.functional as F
import torch_xla
import torch_xla.backends
import torch_xla.debug.metrics as metrics
from torch import nn

import samestep as ss
from samestep.compat_tests.runner import ranks
from samestep.engine.precision import full_precision
from tests.loops import wave
from tests.support import assert_agree


@pytest.fixture
def xla():
    return ss.get_backend("xla")


def hlo_of(*tensors):
    return torch_xla._XLAC._get_xla_tensors_hlo(list(tensors))


def precisions(*tensors):
    """Of each product in the graph that is still to compute them."""
    products = re.findall(r" (?:dot|convolution)\(.*", hlo_of(*tensors))
    return [(re.findall(r"operand_precision=\{(\w+)", op) or ["default"])[0] for op in products]


@contextlib.contextmanager
def users_precision(name):
    torch_xla.backends.set_mat_mul_precision(name)
    try:
        yield
    finally:
        torch_xla.backends.set_mat_mul_precision("default")


PRODUCTS = {
    "operator": lambda a, b: a @ b,
    "with itself": lambda a, b: a @ a.T,
    "batched": lambda a, b: torch.stack([a, -a]) @ b,
    "vector": lambda a, b: a.mv(b[:, 0]),
    "einsum": lambda a, b: torch.einsum("ij,jk->ki", a, b),
    "list": lambda a, b: torch.linalg.multi_dot([a, b, b.T]),
    "in place": lambda a, b: (c := b[:3].clone(), c.addmm_(a, b))[0],
    "scaled": lambda a, b: torch.baddbmm(b[None, :3], a[None], b[None], alpha=0.3, beta=2),
    "out": lambda a, b: (c := b[:3].clone(), torch.mm(a, b, out=c))[0],
    "aten": lambda a, b: torch.ops.aten.mm.default(a, b),
    "convolution": lambda a, b: F.conv1d(a[None], b[None, :3]),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_in_an_update_is_exact(xla, name):
    for phase in range(2):  # the second call is not lowered again
        a, b = wave(3, 4, phase=phase), wave(4, 2, phase=phase)
        with full_precision(xla.device):
            result = PRODUCTS[name](xla.tensor(a), xla.tensor(b))
        assert set(precisions(result)) == {"highest"}
        assert_agree(result.cpu(), PRODUCTS[name](a, b))


def test_a_product_that_falls_back_to_the_cpu_gets_its_real_operands(xla):
    a, b = wave(3, 4), wave(4, 2)
    with full_precision(xla.device):
        result = torch.addmm(xla.tensor(b[:3]), xla.tensor(a), xla.tensor(b), alpha=0.3)
    assert_agree(result.cpu(), b[:3] + 0.3 * a @ b)
    metrics.clear_all()  # later tests look for fallbacks


@pytest.mark.parametrize("given", [True, False], ids=["backend", "no backend"])
def test_muon_is_exact_and_the_model_keeps_the_user_s_precision(xla, given):
    model = xla.prepare(nn.Linear(4, 3, bias=False))
    optimizer = ss.Muon(model.parameters(), lr=0.1, backend=xla if given else None)
    with users_precision("high"), xla.graph():
        model(xla.tensor(wave(5, 4))).square().sum().backward()
        of_the_model = precisions(model.weight.grad)
        optimizer.step()
        found = precisions(model.weight)
        assert torch_xla.backends.get_mat_mul_precision() == "high"
    assert of_the_model == ["high", "high"]
    assert [level for level in found if level != "highest"] == of_the_model and "highest" in found


def test_kfac_is_exact_hooks_included(xla):
    model = xla.prepare(nn.Linear(4, 3))
    kfac = ss.KFAC(model, backend=xla)
    with xla.graph():
        model(xla.tensor(wave(5, 4))).square().sum().backward()
        of_the_model = precisions(model.weight.grad)
        kfac.step()
        found = precisions(model.weight.grad)
    assert (
        [level for level in found if level != "highest"] == of_the_model == ["default", "default"]
    )
    assert "highest" in found


def test_the_suite_s_models_are_exact_too(xla):
    with users_precision("default"), torch.backends.cudnn.flags():
        ranks._set_up(xla)
        assert precisions(xla.tensor(wave(3, 4)) @ xla.tensor(wave(4, 2))) == ["highest"]


def test_a_barrier_parts_rounding_a_weight_from_widening_it_again(xla):
    model = xla.prepare(nn.Linear(4, 3, bias=False).bfloat16())
    optimizer = ss.SGD(model.parameters(), lr=0.1, backend=xla)
    with xla.graph():
        model.weight.grad = xla.tensor(wave(3, 4), torch.bfloat16)
        optimizer.step()
        hlo = hlo_of(optimizer.state[model.weight]["remainder"])
    assert re.search(r"= \(?bf16\[3,4\]\S* opt-barrier\(", hlo)
    assert optimizer.state[model.weight]["remainder"].cpu().any()
