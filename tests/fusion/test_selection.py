"""The native top k against a stable sort, and when it is used."""

import math
import random
import warnings

import numpy as np
import pytest
import torch

import samestep as ss
from samestep.engine.fusion import native
from samestep.optimizers.compression.top_k import top_k
from tests.support import assert_agree, parameters, state_of, take_steps

SHAPES = [(), (1,), (7,), (383,), (384,), (31, 33), (8192,), (37, 19, 3, 3), (70_001,), (3, 45_007)]


def by_sorting(tensor, k):
    values = tensor.double().numpy().ravel()
    scores = np.where(np.isnan(values), math.inf, np.abs(values))
    return sorted(np.argsort(-scores, kind="stable")[:k].tolist())


def random_tensor(rng, dtype):
    shape = rng.choice(SHAPES)
    size, limits = math.prod(shape), torch.finfo(dtype)
    noise = torch.randn(size, dtype=dtype, generator=torch.manual_seed(rng.getrandbits(31)))
    values = rng.choice(
        [
            lambda: noise,
            lambda: noise.round(),
            lambda: noise * 0,  # of both signs
            lambda: noise.sign(),
            lambda: noise * (noise > 3.3),
            lambda: noise.abs().sort(descending=rng.random() < 0.5).values,
            lambda: 1 + (noise * 9).round() * limits.eps,  # only the last digit decides
            lambda: noise * limits.tiny / 8,
            lambda: noise * limits.max,
            lambda: noise.log(),  # half are NaN
        ]
    )()
    for special in rng.choices([math.nan, -math.nan, -math.inf, math.inf], k=rng.choice([0, 0, 5])):
        values[rng.choice([rng.randrange(size), -1])] = special
    order = rng.sample(range(len(shape)), len(shape))
    return rng.choice(
        [
            lambda: values.view(shape),
            lambda: values.view(shape).permute(order),
            lambda: torch.cat([values.new_full((1,), math.inf), values])[1:].view(shape),
            lambda: values[::2],
            lambda: values[0].expand(shape),
        ]
    )()


def random_count(rng, size):
    shares = [1000, 1000, 384, 100, 48, 47, 4]
    return rng.choice(
        [1, size, rng.randint(1, size), *(math.ceil(size / share) for share in shares)]
    )


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_it_chooses_what_a_stable_sort_does_on_any_number_of_threads(dtype, seed, set_threads):
    rng = random.Random(f"{dtype} {seed}")
    tensors = [random_tensor(rng, dtype) for _ in range(80)]
    counts = [random_count(rng, tensor.numel()) for tensor in tensors]
    expected = list(map(by_sorting, tensors, counts))
    for threads, fused in [(1, False), (1, True), (2, True), (5, True)]:
        set_threads(threads)
        assert [
            sorted(indices.tolist()) for indices in top_k(tensors, counts, True, fused)
        ] == expected


@pytest.mark.parametrize("shape", [(2, 3), (300, 400)])
def test_a_tie_in_a_transposed_tensor_goes_by_rows(shape):
    tensor = torch.zeros(shape[::-1]).T
    tensor[0, -1] = tensor[1, 0] = 1  # the second comes first in memory
    assert top_k([tensor], [1], True, True)[0].tolist() == [shape[1] - 1]


def test_what_the_native_loop_cannot_read_never_reaches_it():
    values = torch.tensor([1.0, -3, 2])
    shifted = torch.frombuffer(
        bytearray(b"." + values.numpy().tobytes()), dtype=values.dtype, offset=1
    )
    for tensors in [values, values.double()], [values.half()], [shifted]:
        found = top_k(tensors, [1] * len(tensors), True, True)
        assert [indices.tolist() for indices in found] == [[1]] * len(tensors)
    assert top_k([values.to("meta")], [1], True, True)[0].is_meta
    for k in (0, 4):
        with pytest.raises(ValueError, match=f"no top {k} of 3"):
            top_k([values], [k], True, True)
    for tensor in torch.ones(40, 50), torch.ones(40, 50).T:
        tensor.untyped_storage().resize_(7996)
        with pytest.raises(RuntimeError, match="freed"):
            top_k([tensor], [1], True, True)


def test_without_a_compiler_it_says_so_once_or_raises(monkeypatch):
    monkeypatch.setenv("CXX", "absent")
    monkeypatch.setattr(native, "_libraries", {})
    monkeypatch.setattr(native, "_warned", set())
    values = [torch.tensor([1.0, -3, 2])]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert [top_k(values, [1], True, None)[0].item() for _ in range(2)] == [1, 1]
    assert ["compiler" in str(warning.message) for warning in caught] == [True]
    with pytest.raises(ss.SetupError, match="compiler"):
        top_k(values, [1], True, True)


@pytest.mark.parametrize(
    ("name", "options"),
    [("DGCSGD", {"momentum": 0.9, "weight_decay": 0.1}), ("SparsifiedSGD", {"selection": "topk"})],
)
def test_an_optimizer_compiles_it_only_when_fused_and_takes_the_same_steps(
    name, options, monkeypatch
):
    load, loaded, results = native.load, [], []

    def recorded(source, required):
        loaded.append(source)
        return load(source, required)

    monkeypatch.setattr(native, "load", recorded)
    for fused in (False, None, True):  # None does not compile for so few entries
        params = parameters(shapes={"matrix": (90, 101), "kernel": (16, 32, 3, 3)})
        params[1].data = params[1].data.contiguous(memory_format=torch.channels_last)
        optimizer = getattr(ss, name)(params, lr=0.1, fused=fused, **options)
        take_steps(optimizer, range(3))
        assert any("top_k" in source for source in loaded) == bool(fused)
        results.append(state_of(optimizer))
    assert_agree(results[2], results[0])
