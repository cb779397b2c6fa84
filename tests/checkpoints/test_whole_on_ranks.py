"""On several ranks, no rank's state is lost or handed to another."""

import contextlib
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

import samestep as ss
from tests.ranks.bodies import on_ranks
from tests.support import assert_agree, assert_identical


def draws(generator):
    own = torch.rand(1, generator=generator).item()
    return [torch.rand(1).item(), random.random(), np.random.random(), own]


def seeded(backend, path, apart, call):
    backend.seed(5 + backend.rank * apart)
    generator = torch.Generator().manual_seed(5 + backend.rank * apart)
    if call is ss.save:
        draws(generator)
    call(path, backend=backend, generator=generator)
    return draws(generator)


@pytest.mark.parametrize("apart", [True, False])
def test_one_rank_s_random_state_on_two_is_as_they_were_seeded(pool, tmp_path, apart):
    expected = seeded(ss.Backend(), tmp_path, apart, ss.save)
    first, second = pool.run(seeded, tmp_path, apart, ss.load)
    assert first == expected
    assert [ours != theirs for ours, theirs in zip(first, second, strict=True)] == [apart] * 4
    assert pool.run(seeded, tmp_path, apart, ss.load) == [first, second]


def test_ranks_that_were_apart_stay_so_on_more(pools, tmp_path):
    expected = pools("cpu", 2).run(seeded, tmp_path, True, ss.save)
    found = pools("cpu", 3).run(seeded, tmp_path, False, ss.load)
    assert found[:2] == expected
    assert len({number for numbers in found for number in numbers[:3]}) == 9


@on_ranks
def test_portable_dropout_resumes_without_the_backend_being_passed(backend, tmp_path):
    def start():
        backend.seed(1, portable=True)
        model = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.5))
        nn.init.ones_(model[0].weight), nn.init.ones_(model[0].bias)
        optimizer = ss.SGD(backend.prepare(model).parameters(), 0.1, backend=backend)

        @backend.step
        def step(inputs):
            model(inputs).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()

        return model, optimizer, lambda: [step(x) for x in backend.batches([torch.ones(8, 4)])]

    try:
        model, optimizer, train = start()
        train()
        ss.save(tmp_path, model, optimizer)
        train()
        resumed, optimizer, train = start()
        ss.load(tmp_path, resumed, optimizer)
        train()
    finally:
        backend.seed(0)
    assert_identical(*(backend.to_host(side[0].weight) for side in (resumed, model)))


@on_ranks
def test_a_pruned_run_is_saved_inside_applied_and_loaded_in_place(backend, tmp_path):
    def build(value):
        model = nn.Linear(2, 2, bias=False)
        model.weight.data = torch.tensor([[1.0, 2.0], [3.0, 4.0]]) * value
        optimizer = ss.SGD(backend.prepare(model).parameters(), 1.0, backend=backend)
        extra = {"mean": backend.full([2], value), "best": model.state_dict()}
        return {"model": model, "optimizer": optimizer, "ema": ss.EMA(model), "extra": extra}

    run, resumed = build(1.0), build(9.0)
    run["extra"]["best"] = {"weight": torch.ones(2, 2)}
    run["optimizer"].prune(0.5)
    with backend.graph():
        (run["model"].weight * 1).sum().backward()
        run["optimizer"].step()
    with run["ema"].applied():
        assert backend.to_host(run["model"].weight).tolist() == [[0, 0], [3, 4]]
        ss.save(tmp_path, **run)
    mean = resumed["extra"]["mean"]
    ss.load(tmp_path, **resumed)
    assert backend.to_host(resumed["model"].weight).tolist() == [[0, 0], [2, 3]]
    assert backend.to_host(resumed["extra"]["best"]["weight"]).tolist() == [[1, 1], [1, 1]]
    assert backend.to_host(mean).tolist() == [1, 1]


def own_replica(backend, path, call):
    torch.manual_seed(backend.rank if call is ss.save else 9)
    model = nn.Linear(2, 2)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    model(torch.rand(2)).sum().backward()
    optimizer.step()
    call(path, model, optimizer, backend=backend)
    return model.weight.detach(), optimizer.state[model.weight]["momentum_buffer"]


def test_replicas_that_differ_are_each_kept(pool, tmp_path):
    saved = pool.run(own_replica, tmp_path, ss.save)
    assert_identical(pool.run(own_replica, tmp_path, ss.load), saved)
    with pytest.raises(ss.CheckpointError, match="model differs between 2 ranks"):
        ss.load(tmp_path, model := nn.Linear(2, 2))
    assert list(ss.load(tmp_path, model, strict=False)) == ["model"]
    assert_identical(model.weight.detach(), saved[0][0])


@on_ranks
def test_a_step_that_was_cut_on_one_rank_is_refused_on_all(backend, tmp_path):
    class Cut(ss.SGD):
        def apply_step(self, sets):
            super().apply_step(sets)
            if backend.rank == 1:
                raise KeyboardInterrupt

    model = backend.prepare(nn.Linear(2, 2))
    optimizer = Cut(model.parameters(), 0.1, backend=backend)
    model(backend.ones([2])).sum().backward()
    with contextlib.suppress(KeyboardInterrupt):
        optimizer.step()
    with pytest.raises(ss.CheckpointError, match="step unfinished"):
        ss.save(tmp_path, model, optimizer)
    assert not list(tmp_path.iterdir())


def validated_on_averages(backend, sharded):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)), torch.rand(3, 4)
    if sharded:
        fully_shard(model)
    optimizer, ema, outputs = ss.SGD(model.parameters(), 0.1), ss.EMA(model, 0.5), []
    for _ in range(3):
        model(inputs).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            outputs.append(model(inputs))  # which leaves the root's parameters gathered
            ema.update()
            outputs.append(model(inputs))
            with ema.applied():
                outputs.append(model(inputs))
    return outputs


def test_fsdp_validates_on_the_averages_and_trains_on(pools):
    for outputs in pools("cpu", 2).run(validated_on_averages, True):
        assert_agree(outputs, validated_on_averages(None, False))
