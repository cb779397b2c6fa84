"""`xla:spmd` on four CPU devices. Its mode holds for a whole process, so the tests borrow one."""

import copy
from dataclasses import dataclass
from functools import partial

import pytest
import torch
import torch_xla
import torch_xla.distributed.spmd as xs
from torch import nn

import samestep as ss
from samestep.processes.pool import RankPool
from tests import loops
from tests.conformance.support_matrix import assert_conforms
from tests.ranks.bodies import on_ranks
from tests.support import assert_agree


@pytest.fixture(scope="module")
def pool(pools):
    return pools("xla:spmd", 1)


def part_of(tensor):
    """The shape of what each device really holds."""
    torch_xla.sync(wait=True)
    (shape,) = {tuple(shard.data.shape) for shard in xs.XLAShardedTensor(tensor).local_shards}
    return shape


class Run:
    """Weights of (8, 6), (8,), (7, 8), (7,) and (3, 7), on batches of 12 rows."""

    def __init__(self, backend, make, before=lambda model: None):
        torch.manual_seed(0)
        layers = nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 7), nn.Linear(7, 3, bias=False)
        self.backend, self.model = backend, backend.prepare(nn.Sequential(*layers))
        before(self.model)
        self.optimizer = make(self.model.named_parameters(), lr=0.01, backend=backend)

    def take(self, steps):
        for x in self.backend.batches([loops.wave(12, 6)], steps):
            self.model(x).square().mean().backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self

    def assert_settled(self):
        """Two more steps compile nothing, and read nothing."""
        before = self.backend.inspector.graph_counts()
        assert self.take(2).backend.inspector.graph_counts() == before

    def parts(self, slot=None):
        params = self.model.parameters()
        return [part_of(self.optimizer.state[p][slot] if slot else p) for p in params]

    def weights(self):
        return {name: param.detach().cpu() for name, param in self.model.named_parameters()}


WHOLE = [(8, 6), (8,), (7, 8), (7,), (3, 7)]
SPREAD = [(2, 6), (2,), (7, 2), (2,), (3, 2)]
MARKED = [(4, 3), (8,), (4, 8), (7,), (3, 7)]


def mark(model):
    torch_xla.sync(wait=True)  # it cannot mark a weight that a step is still computing
    mesh = xs.Mesh([0, 1, 2, 3], (2, 2), ("x", "y"))
    xs.mark_sharding(model[0].weight, mesh, ("x", "y"))
    xs.mark_sharding(model[2].weight, mesh, ("y", None))


@on_ranks
def test_spread_state_stays_so_through_steps_masks_and_loads(backend, tmp_path):
    make = partial(ss.LAMB, shard_state=True, max_grad_norm=0.1, skip_nonfinite=True)
    run, plain = Run(backend, make), Run(ss.Backend(), make)
    assert run.parts("exp_avg") == SPREAD
    for trainer in (run, plain):
        trainer.take(1).optimizer.prune(0.3)
    assert run.parts("exp_avg") == SPREAD
    run.take(2).assert_settled()
    assert (run.parts("exp_avg_sq"), run.parts()) == (SPREAD, WHOLE)
    assert part_of(run.optimizer.state[run.model[3].weight]["mask"]) == (3, 2)
    assert_agree(run.weights(), plain.take(4).weights())

    ss.save(tmp_path / "here", run.model, run.optimizer)
    ss.load(tmp_path / "here", plain.model, plain.optimizer)
    ss.save(tmp_path / "there", plain.take(1).model, plain.optimizer)
    ss.load(tmp_path / "there", run.model, run.optimizer)
    assert (run.parts("exp_avg"), run.parts()) == (SPREAD, WHOLE)
    run.assert_settled()
    run.optimizer.load_state_dict(copy.deepcopy(run.optimizer.state_dict()))
    assert run.parts("exp_avg") == SPREAD
    run.assert_settled()
    assert_agree(run.weights(), plain.take(4).weights())


@pytest.mark.parametrize("early", [True, False])
@on_ranks
def test_state_lies_like_its_parameter(backend, early, tmp_path):
    run = Run(backend, ss.AdamW, mark if early else lambda model: None)
    if early:
        assert part_of(run.optimizer.state[run.model[0].weight]["exp_avg"]) == (4, 3)
    else:
        mark(run.take(1).model)
    run.take(2 + early).assert_settled()
    assert run.parts("exp_avg") == run.parts() == MARKED
    ss.save(tmp_path, run.model, run.optimizer)
    ss.load(tmp_path, run.model, run.optimizer)
    with ss.EMA(run.model).applied():
        assert run.parts() == MARKED
    assert run.parts("exp_avg_sq") == run.parts() == MARKED
    run.assert_settled()
    assert_agree(run.weights(), Run(ss.Backend(), ss.AdamW).take(7).weights())


@on_ranks
def test_shard_state_spreads_what_a_parameter_s_layout_would_repeat(backend):
    run = Run(backend, partial(ss.AdamW, shard_state=True), mark).take(1)
    assert (run.parts("exp_avg"), run.parts()) == ([(4, 3), *SPREAD[1:]], MARKED)


def test_a_sample_of_the_suite():
    """`UPDATE_DOCS=1` runs all of it, which takes minutes."""
    assert_conforms("xla:spmd", sample="tensors or runner or tied or (lars and reference)")


@dataclass
class Record:
    x: torch.Tensor
    more: dict


@on_ranks
def test_batches_are_split_by_rows(backend):
    sizes = {8: 2, 6: 3, 7: 7, 1: 1}
    given = [Record(loops.wave(n, 3), {"id": torch.arange(n), "scale": 2}) for n in sizes]
    with pytest.warns(UserWarning, match="not a multiple of 4"):
        batches = list(backend.batches(given))
    for batch, host in zip(batches, given, strict=True):
        batch.x.sum().item()  # data that no graph has needed is still on the host
        batch.more["id"].sum().item()
        rows = sizes[len(host.x)]
        assert (part_of(batch.x), part_of(batch.more["id"])) == ((rows, 3), (rows,))
        assert_agree(batch.x.mean(0).cpu(), host.x.mean(0))


@on_ranks
def test_an_embedding_takes_a_last_batch_of_any_size(backend):
    """XLA aborts where it would have to pad the indices."""
    model = backend.prepare(nn.Embedding(7, 3))
    for tokens in backend.batches([torch.arange(7), torch.arange(6)]):
        backend.step(lambda batch: model(batch).sum().backward())(tokens)
    assert model.weight.grad[:, 0].tolist() == [2] * 6 + [1]


@on_ranks
def test_batch_norm_sees_the_whole_batch(backend):
    plain = nn.BatchNorm1d(3)
    model, x = backend.prepare(copy.deepcopy(plain)), loops.wave(8, 3) + 1
    assert_agree(backend.step(model)(next(backend.batches([x]))).cpu(), plain(x))
    assert_agree({k: v.cpu() for k, v in model.state_dict().items()}, dict(plain.state_dict()))


def test_dropout_means_and_resumes_follow_one_cpu(pool, tmp_path):
    loops.assert_follows_one_cpu(partial(loops.train_on, pool), tmp_path)


def test_evaluation(pool):
    pool.run(loops.check_evaluation)


@on_ranks
def test_it_shares_no_process_with_plain_xla(backend):
    with pytest.raises(ss.SetupError, match="cannot share a process"):
        ss.get_backend("xla")
    with pytest.raises(ss.SetupError, match="starts no replicas"):
        ss.launch(print, "xla", 2)


def test_it_joins_neither_plain_xla_nor_replicas():
    ss.get_backend("xla")
    with pytest.raises(ss.SetupError, match="cannot share a process"):
        ss.get_backend("xla:spmd")
    with pytest.raises(ss.SetupError, match="CPU_NUM_DEVICES=2"):
        RankPool("xla:spmd", 2)
