"""Models as people really write them, and batches that go wrong."""

import copy
import gc
import io
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import samestep as ss
from samestep.optimizers.kfac import Layer, layers, register_layer
from tests.kfac import reference
from tests.kfac.reference import assert_close, backward, gradients, mlp
from tests.support import assert_identical


def preconditioned(model, loss, **options):
    """K-FAC after one step, with the gradients before and after it."""
    kfac = ss.KFAC(model, factor_decay=0.5, **options)
    loss(model).backward()
    before = gradients(model)
    kfac.step()
    return kfac, before, gradients(model)


def changed(before, after):
    return {name for name in after if not torch.equal(before[name], after[name])}


def reasons(kfac):
    return {name: layer.reason for name, layer in kfac.report().layers.items()}


def assert_trains(model, loss, steps=15):
    kfac, sgd = ss.KFAC(model, kl_clip=0.01), torch.optim.SGD(model.parameters(), lr=0.1)
    losses = []
    for _ in range(steps):
        sgd.zero_grad()
        losses.append(loss(model))
        losses[-1].backward()
        kfac.step()
        sgd.step()
    assert losses[-1] < 0.7 * losses[0]


class Residual(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.second = nn.Conv2d(2, 2, 3, padding=1), nn.Conv2d(2, 2, 3, padding=1)
        self.rows = nn.Linear(5, 4)  # on more than two dimensions, it returns a view
        self.relu, self.in_place = nn.ReLU(in_place), in_place

    def forward(self, x):
        out = self.second(self.relu(self.first(x)))
        if self.in_place:
            out += x
        else:
            out = out + x
        return self.relu(self.rows(self.relu(out)))


def test_in_place_relu_and_residual_give_the_out_of_place_update():
    images = 10 * torch.randn(3, 2, 5, 5, generator=torch.Generator().manual_seed(0))
    runs = [preconditioned(Residual(flag), lambda m: m(images).square().sum()) for flag in (0, 1)]
    (plain, _, expected), (in_place, before, after) = runs
    assert_identical(after, expected)
    assert_identical(in_place.state_dict(), plain.state_dict())
    assert changed(before, after) == set(before)
    for layer in in_place.state_dict()["layers"].values():
        assert layer["G"].triu(1).any(), "no output gradient arrived"


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_counts_each_call_once(reentrant):
    x = reference.batch(0, rows=40)[0].requires_grad_()
    runs = [
        preconditioned(mlp(), lambda m: m(x).sum() + m(2 * x).sum()),
        preconditioned(
            mlp(), lambda m: m(x).sum() + checkpoint(m, 2 * x, use_reentrant=reentrant).sum()
        ),
    ]
    assert_close(runs[1][0].state_dict(), runs[0][0].state_dict())


def test_a_grouped_convolution_is_listed_as_skipped_and_trains():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 4, 3, groups=2), nn.Conv2d(4, 1, 1))
    images = torch.randn(4, 2, 4, 4)

    def loss(model):
        return (model(images) - 1).square().mean()

    kfac, before, after = preconditioned(copy.deepcopy(model), loss)
    assert reasons(kfac) == {"0": "it is a grouped convolution (groups=2)", "1": None}
    assert "skipped: it is a grouped convolution" in str(kfac.report())
    assert changed(before, after) == {"1.weight", "1.bias"}
    assert_trains(model, loss)


def test_an_unused_layer_and_attention_pass_through_and_train():
    torch.manual_seed(0)
    parts = {"unused": nn.Linear(4, 4), "attention": nn.MultiheadAttention(4, 2)}
    model, x = nn.ModuleDict(parts | {"head": nn.Linear(4, 1)}), torch.randn(5, 3, 4)

    def loss(model):
        return (model.head(input=model.attention(x, x, x)[0]) - 1).square().mean()

    kfac, before, after = preconditioned(copy.deepcopy(model), loss)
    assert changed(before, after) == {"head.weight", "head.bias"}
    assert "unused.weight" not in after
    assert "MultiheadAttention" in reasons(kfac)["attention.out_proj"]
    assert_identical(kfac.state_dict()["layers"]["unused"]["A"], torch.eye(5))
    assert_trains(model, loss)


def test_gpt2_has_its_blocks_preconditioned_and_its_vocabulary_skipped():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=8, n_head=2, n_positions=8))
    tokens, probe, seen = torch.randint(50257, (2, 8)), model.transformer.h[1].mlp.c_fc, {}
    probe.register_full_backward_hook(lambda _, __, grads: seen.update(y=grads[0]))
    probe.register_forward_pre_hook(lambda _, args: seen.update(x=args[0].detach()))
    with pytest.warns(UserWarning, match=r"lm_head: a factor of side 50257 \(9.4 GiB\)"):
        kfac, before, after = preconditioned(
            model, lambda m: m(tokens, labels=tokens).loss, kl_clip=None
        )
    report = kfac.report()
    owners = {name for name, module in model.named_modules() if list(module.parameters(False))}
    used = {name for name, layer in report.layers.items() if layer.preconditioned}
    assert set(report.layers) == owners
    assert len(used) == 8 and {report.layers[name].kind for name in used} == {"Conv1D"}
    assert changed(before, after) == {
        f"{name}.{key}" for name in used for key in ("weight", "bias")
    }
    assert report.bytes == sum(t.nbytes for state in kfac.state.values() for t in state.values())
    assert report.bytes < 100_000

    def matrix(grads, name="transformer.h.1.mlp.c_fc"):
        return torch.cat([grads[f"{name}.weight"].T, grads[f"{name}.bias"][:, None]], 1)

    a, g = (
        reference.from_identity(e, 0.5) for e in reference.estimates(probe, seen["x"], seen["y"])
    )
    assert_close(matrix(after), reference.solve(a, g, matrix(before), 0.001))


def test_conv1d_is_known_without_importing_transformers():
    code = "import sys, torch, samestep; samestep.KFAC(torch.nn.Linear(1, 1)); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "samestep.optimizers.kfac" in modules and "transformers" not in modules


def test_each_reason_to_skip():
    model = nn.ModuleDict(
        {name: nn.Linear(2, 2) for name in ("kept", "tied", "frozen", "by_name", "parent")}
        | {"by_class": nn.Conv2d(1, 1, 1), "norm": nn.LayerNorm(2)}
        | {"spectral": nn.utils.spectral_norm(nn.Linear(2, 2))}
    )
    model.tied.weight = model.kept.weight
    model.frozen.bias.requires_grad_(False)
    model.parent.child = nn.Identity()
    found = reasons(ss.KFAC(model, skip_layers=["_na", "^Conv"]))
    assert found.pop("kept") is None
    expected = ["with 'kept'", "frozen", "'_na'", "inside", "'^Conv'", "no factors", "computed"]
    for reason, words in zip(found.values(), expected, strict=True):
        assert words in reason


class Pointwise(Layer):
    """A `Conv1d` with a kernel of 1."""

    def input_rows(self, inputs):
        return inputs.transpose(1, 2).flatten(0, 1)

    output_rows = input_rows


def test_a_registered_layer_matches_the_linear_that_it_equals(monkeypatch):
    monkeypatch.setattr(layers, "_LAYER_CLASSES", dict(layers._LAYER_CLASSES))
    register_layer(nn.Conv1d, Pointwise)
    torch.manual_seed(0)
    conv, linear, x = nn.Conv1d(3, 2, 1), nn.Linear(3, 2), torch.randn(4, 3, 5)
    linear.load_state_dict({"weight": conv.weight[..., 0], "bias": conv.bias})
    _, _, ours = preconditioned(conv, lambda m: m(x).square().mean())
    _, _, expected = preconditioned(linear, lambda m: m(x.mT).square().mean())
    assert_close(ours | {"weight": ours["weight"][..., 0]}, expected)
    with pytest.raises(ValueError, match="or a subclass"):
        register_layer(nn.Conv1d, print)


def test_hooks_stay_out_of_copies_and_go_with_their_kfac():
    model = mlp()
    kfac = ss.KFAC(model)
    torch.save(model, io.BytesIO())
    backward(copy.deepcopy(model), 0)
    kfac.step()
    assert_identical(kfac.state_dict()["layers"]["0"]["A"], torch.eye(5))
    del kfac
    gc.collect()
    assert not model[0]._forward_hooks


def test_a_singular_factor_then_an_overflowing_batch_keep_the_last_good_decomposition():
    torch.manual_seed(0)
    layer = nn.Linear(4, 3)
    kfac = ss.KFAC(layer, factor_decay=0.5, use_eigen_decomp=False, kl_clip=None)
    reference.take_steps(layer, [kfac], [0])
    good = kfac.state_dict()["layers"][""]

    layer(torch.full((8, 4), 1e8)).sum().backward()  # of rank one, and it swamps the damping
    raw = reference.gradient_matrix(layer)
    with pytest.warns(RuntimeWarning, match="keeps the last good decomposition"):
        kfac.step()
    assert_close(reference.gradient_matrix(layer), good["G_inverse"] @ raw @ good["A_inverse"])
    singular = kfac.state_dict()["layers"][""]
    assert singular["A"].max() > 1e15

    layer.zero_grad()
    backward(layer, 1, input_scale=torch.inf)
    with pytest.warns(RuntimeWarning) as said:
        kfac.step()
    assert "overflowed" in str(said[0].message) and "left them" in str(said[-1].message)
    assert_identical(
        kfac.state_dict()["layers"][""], good | {name: singular[name] for name in "AG"}
    )
    report = kfac.report()
    assert (report.layers[""].dropped, report.layers[""].failed, report.unchanged_steps) == (
        2,
        2,
        1,
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_only_the_overflowing_micro_batch_is_dropped_and_finite_gradients_survive():
    clean, spoiled = mlp(), mlp()
    steppers = [ss.KFAC(clean), ss.KFAC(spoiled, accumulation_steps=2)]
    backward(clean, 0), backward(spoiled, 0), backward(spoiled, 1, input_scale=torch.nan)
    spoiled[2].zero_grad()
    spoiled[2].weight.grad, spoiled[2].bias.grad = torch.ones(3, 5), torch.ones(3)
    for kfac in steppers:
        kfac.step()
    assert_identical(steppers[1].state_dict(), steppers[0].state_dict())
    assert_identical(spoiled[2].weight.grad, torch.ones(3, 5))


def test_eigh_that_raises_keeps_the_last_good_decomposition(monkeypatch):
    model = mlp()
    kfac = ss.KFAC(model)
    reference.take_steps(model, [kfac], [0])
    good = kfac.state_dict()["layers"]["0"]

    def no_convergence(matrix):
        raise torch.linalg.LinAlgError("The algorithm failed to converge")

    monkeypatch.setattr(torch.linalg, "eigh", no_convergence)
    with pytest.warns(RuntimeWarning, match="could not decompose the factors of layer '0', '2'"):
        reference.take_steps(model, [kfac], [1])
    now = kfac.state_dict()["layers"]["0"]
    assert changed(good, now) == {"A", "G"}
