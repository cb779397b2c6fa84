"""Factors, preconditioning and clipping against plain float64."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import samestep as ss
from samestep.backends.base import Capabilities
from samestep.optimizers.kfac.methods import Inverse, newton_schulz
from samestep.optimizers.kfac.symmetric import pack, triangle_size, unpack
from tests.kfac import reference
from tests.kfac.reference import (
    assert_close,
    backward,
    conditioned,
    gradient_matrix,
    gradients,
    mlp,
)
from tests.support import assert_identical

LAYERS = {
    "linear": (lambda: nn.Linear(4, 3), (5, 4)),
    "sequence, no bias": (lambda: nn.Linear(4, 3, bias=False), (2, 5, 4)),
    "one vector": (lambda: nn.Linear(4, 3), (4,)),
    "wide enough for strips": (lambda: nn.Linear(200, 2), (7, 200)),
    "strided": (lambda: nn.Conv2d(2, 3, (3, 2), stride=(2, 3), padding=(1, 0)), (3, 2, 8, 9)),
    "dilated": (lambda: nn.Conv2d(2, 3, 3, stride=2, dilation=(2, 3)), (3, 2, 9, 10)),
    "same, even kernel": (lambda: nn.Conv2d(2, 3, (2, 4), padding="same"), (3, 2, 5, 6)),
    "valid, unbatched": (lambda: nn.Conv2d(2, 3, 2, padding="valid", bias=False), (2, 5, 6)),
    "reflect": (lambda: nn.Conv2d(2, 3, 3, padding=2, padding_mode="reflect"), (2, 2, 5, 6)),
    "circular": (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="circular"), (2, 2, 5, 6)),
    "replicate": (lambda: nn.Conv2d(2, 3, 3, padding=1, padding_mode="replicate"), (2, 2, 5, 6)),
    "in several pieces": (lambda: nn.Conv2d(12, 2, 3, padding=1), (41, 12, 24, 24)),
}


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("eigen", [True, False], ids=["eigen", "inverse"])
@pytest.mark.parametrize("eager", [True, False], ids=["eager", "as for a graph"])
@pytest.mark.parametrize("name", LAYERS)
def test_factors_and_unclipped_gradient(name, eager, eigen):
    backend = ss.Backend()
    backend.capabilities = Capabilities(eager=eager)
    torch.manual_seed(0)
    make, shape = LAYERS[name]
    layer, inputs = make(), torch.randn(shape)
    kfac = ss.KFAC(
        layer, damping=0.01, factor_decay=0.5, kl_clip=None, use_eigen_decomp=eigen, backend=backend
    )
    # Inputs this large keep the estimates from vanishing beside the identity.
    positions = layer(inputs).shape[-2:].numel() if isinstance(layer, nn.Conv2d) else 1
    output = layer(inputs := inputs * positions)
    output.backward(output_grad := torch.randn_like(output) * positions)
    a, g = (
        reference.from_identity(e, 0.5) for e in reference.estimates(layer, inputs, output_grad)
    )
    expected = reference.solve(a, g, gradient_matrix(layer), 0.01, eigen)
    kfac.step()
    saved = kfac.state_dict()["layers"][""]
    assert_close([saved["A"], saved["G"]], [a, g])
    assert_identical(saved["A"], saved["A"].T)
    assert (gradient_matrix(layer) - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(("lr", "binds"), [(1.0, True), (1e-3, False), (0, False)])
def test_clipping_scales_all_layers_together(lr, binds):
    plain, clipped = mlp(), mlp()
    steppers = [ss.KFAC(plain, kl_clip=None), ss.KFAC(clipped, lr=lr, kl_clip=1e-3)]
    backward(plain, 0), backward(clipped, 0)
    raw = gradients(plain)
    for kfac in steppers:
        kfac.step()
    z = lr**2 * sum((raw[name] * p).sum().item() for name, p in gradients(plain).items())
    assert (z > 1e-3) == binds
    scale = (1e-3 / z) ** 0.5 if binds else 1
    assert_close(gradients(clipped), {name: p * scale for name, p in gradients(plain).items()})


def test_zero_gradients_stay_zero():
    model = mlp()
    kfac = ss.KFAC(model)
    (0 * model(torch.ones(2, 4)).sum()).backward()
    kfac.step()
    assert not any(grad.any() for grad in gradients(model).values())


def test_frequencies_and_the_frozen_damping():
    torch.manual_seed(0)
    layer = nn.Linear(3, 2)
    kfac = ss.KFAC(layer, factor_decay=0.5, factor_update_freq=2, inv_update_freq=4, kl_clip=None)
    factors = [torch.eye(4).double(), torch.eye(2).double()]
    for step in range(6):
        kfac.param_groups[0]["damping"] = 0.1 * (step + 1)
        inputs, output_grad = torch.randn(5, 3), torch.randn(5, 2)
        layer(inputs).backward(output_grad)
        if step % 2 == 0:
            estimates = reference.estimates(layer, inputs, output_grad)
            factors = [(old + new) / 2 for old, new in zip(factors, estimates, strict=True)]
        if step % 4 == 0:
            decomposed, damping = factors, 0.1 * (step + 1)
        expected = reference.solve(*decomposed, gradient_matrix(layer), damping)
        kfac.step()
        assert_close(gradient_matrix(layer), expected)
        layer.zero_grad()
    assert kfac.steps == 6


def test_only_calls_that_backward_reaches_in_training_count_and_count_equally():
    torch.manual_seed(0)
    layer = nn.Linear(3, 3)
    kfac = ss.KFAC(layer, factor_decay=0.5, accumulation_steps=2)
    first, last, grad = torch.randn(4, 3), torch.randn(9, 3), torch.randn(4, 3)
    hidden = layer(first)
    hidden.retain_grad()
    layer(hidden).backward(grad)  # twice in one pass
    layer(last).backward(last)
    layer(100 * first)
    with torch.no_grad():
        layer(100 * first)
    layer.eval()(100 * first).sum().backward()
    layer.train()(torch.empty(0, 3)).sum().backward()
    kfac.step()
    calls = [(first, hidden.grad), (hidden.detach(), grad), (last, last)]
    estimates = zip(*(reference.estimates(layer, *call) for call in calls), strict=True)
    saved = kfac.state_dict()["layers"][""]
    expected = [reference.from_identity(sum(each) / 3, 0.5) for each in estimates]
    assert_close([saved["A"], saved["G"]], expected)


@pytest.mark.parametrize(("as_function", "unscales"), [(False, True), (True, True), (False, False)])
def test_a_loss_scale_changes_nothing(as_function, unscales):
    plain, scaled = mlp(), mlp()
    scaler = torch.amp.GradScaler("cpu", init_scale=1024, growth_interval=1)
    kfac = ss.KFAC(
        scaled, factor_decay=0.5, grad_scaler=scaler.get_scale if as_function else scaler
    )
    sgd = torch.optim.SGD(scaled.parameters(), lr=0.1)
    for x, y in map(reference.batch, range(3)):
        scaler.scale(F.cross_entropy(scaled(x), y)).backward()
        if unscales:
            scaler.unscale_(sgd)
        kfac.step()
        scaler.step(sgd)
        scaler.update()
        sgd.zero_grad()
    steppers = [ss.KFAC(plain, factor_decay=0.5), torch.optim.SGD(plain.parameters(), lr=0.1)]
    reference.take_steps(plain, steppers, range(3))
    assert scaler.get_scale() == 8192
    assert_close(reference.weights(scaled), reference.weights(plain))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["autocast", "weights"])
def test_factors_are_float32_beside_bf16(dtype):
    torch.manual_seed(0)
    layer, inputs = nn.Linear(4, 3).to(dtype), torch.randn(50, 4).to(dtype)
    kfac = ss.KFAC(layer, factor_decay=0.5)
    with torch.autocast("cpu", torch.bfloat16):
        layer(inputs).backward(output_grad := torch.randn(50, 3).bfloat16())
        kfac.step()
    saved = kfac.state_dict()["layers"][""]
    expected = reference.estimates(layer, inputs, output_grad)
    assert_close([saved["A"], saved["G"]], [reference.from_identity(e, 0.5) for e in expected])
    assert layer.weight.grad.dtype == dtype


@pytest.mark.parametrize("side", range(1, 8))
def test_a_triangle_holds_a_symmetric_matrix(side):
    matrix = torch.randn(side, side, generator=torch.Generator().manual_seed(side))
    matrix = matrix + matrix.T
    assert pack(matrix).shape == (triangle_size(side),) == (len(torch.triu_indices(side, side).T),)
    assert_identical(unpack(pack(matrix), side), matrix)


@pytest.mark.parametrize("spectrum", reference.SPECTRA)
@pytest.mark.parametrize("condition", [1, 1e2, 1e4])
@pytest.mark.parametrize(("side", "scale"), [(2, 1e-6), (33, 1e6), (200, 1)])
def test_the_matmul_only_inverse_matches_the_exact_one(side, scale, condition, spectrum):
    matrix = conditioned(side, condition, spectrum) * scale
    exact = torch.linalg.inv(matrix.double())
    assert (newton_schulz(matrix) - exact).norm() < 1e-3 * exact.norm()


@pytest.mark.parametrize("matmuls_only", [True, False])
def test_an_inverse_beyond_float32_is_reported_not_used(matmuls_only):
    method, damping = Inverse(matmuls_only=matmuls_only), torch.tensor(1e-12)
    assert method.decompose(conditioned(33, 1e4, "spread"), damping)["inverse"].isfinite().all()
    assert method.decompose(conditioned(33, 1e11, "spread"), damping)["inverse"].isnan().all()
