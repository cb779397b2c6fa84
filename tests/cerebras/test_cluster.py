"""What a cluster would do, by the vendor's own code for it. Nothing here contacts one."""

import itertools
import json
import os
import subprocess
import sys
from functools import partial

import cerebras.pytorch as cstorch
import numpy as np
import pytest
import torch
from cerebras.appliance.appliance_client import fw_user_deserialize, fw_user_serialize
from cerebras.appliance.cluster.config import load_cs_cluster_config
from cerebras.pytorch.distributed.cluster_resolver import ApplianceWorkerClusterResolver
from cerebras.pytorch.utils.data.streamer.data_pipe import SampleSpec
from cerebras.pytorch.utils.data.streamer.pytorch_generator import InputGeneratorPyTorch
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset

import samestep as ss
from samestep.backends.cerebras import feeding
from samestep.backends.cerebras.backend import CerebrasBackend, configuration_file
from samestep.data import Position, ReadPlan
from samestep.processes.child import forked

STEPS = 7


def shuffled(size, rows=18):
    dataset = TensorDataset(torch.arange(rows), -torch.arange(rows))
    return DataLoader(dataset, size, shuffle=True)


def feed(source, steps, position=None, sharded=False):
    return feeding.Feed(source, steps, position or Position(source), ReadPlan(), sharded)


def streamed(sent, shares, workers):
    """The rows of each step, as the vendor's input workers would give them to the wafers."""
    spec = SampleSpec(
        [SampleSpec.TensorSpec(f"input_{n}", np.dtype("int64"), (1,), n) for n in (0, 1)]
    )

    def as_worker(rank):
        torch.manual_seed(100 + rank)
        ApplianceWorkerClusterResolver.configure(rank, len(shares) * workers, len(shares), workers)
        pipe = InputGeneratorPyTorch(fw_user_deserialize(sent), spec, [[share] for share in shares])
        blocks = list(itertools.islice(pipe, STEPS))
        assert all((block[0] == -block[1]).all() for block in blocks)
        return [block[0].tolist() for block in blocks]

    blocks = [forked(partial(as_worker, rank)) for rank in range(len(shares) * workers)]
    return [
        [row for own in blocks[step % workers :: workers] for row in own[step // workers]]
        for step in range(STEPS)
    ]


def feed_a_cluster(backend, shares, workers, rows, done, saved_by):
    size = sum(shares)
    source = partial(shuffled, size, rows)
    torch.manual_seed(0)
    loader = source()
    order = [row for _ in range(9) for x, _ in loader for row in x.tolist()]
    torch.manual_seed(0)
    position = Position(source)
    if saved_by == "cpu":
        batches = ss.Backend().batches(source, 99)
        assert len(list(itertools.islice(batches, done))) == done
        position.load(batches.state_dict())
    elif saved_by == "a cluster":
        next(iter(feed(source, 99, position).loader()))  # the host's only batch
        assert len(list(position.counted(range(done)))) == done
        position.load(position.state())
    loader = feed(source, None, position).loader()
    found = streamed(fw_user_serialize(loader.input_fn, recurse=True), shares, workers)
    assert found == [order[step * size :][:size] for step in range(done, done + STEPS)]


@pytest.mark.parametrize(
    ("shares", "workers", "rows", "done", "saved_by"),
    [
        ([6], 1, 18, 0, None),
        ([4, 2], 2, 18, 0, None),  # unequal wafers
        ([3, 3], 1, 18, 4, "cpu"),
        ([6], 2, 18, 5, "a cluster"),
    ],
    ids=str,
)
def test_the_workers_stream_each_row_once_in_the_cpu_s_order(
    tracer, shares, workers, rows, done, saved_by
):
    tracer.run(feed_a_cluster, shares, workers, rows, done, saved_by)


def unseeded():
    order = np.random.default_rng().permutation(18).tolist()
    return DataLoader(shuffled(6).dataset, 6, sampler=order)


def test_a_generator_without_a_seed_is_refused_for_several_workers():
    feed(unseeded, 3).check_workers(1, 1)
    feed(partial(shuffled, 6), 3).check_workers(2, 2)
    with pytest.raises(ss.SetupError, match="Seed each generator"):
        feed(unseeded, 3).check_workers(1, 2)


def own_shard():
    rank = cstorch.distributed.get_streaming_rank() if cstorch.distributed.is_streamer() else 0
    return DataLoader(Subset(shuffled(3).dataset, range(rank, 18, 2)), 3)


def on_two_wafers(backend, source, sharded):
    (given := feed(source, STEPS, sharded=sharded)).check_workers(2, 1)
    try:
        return streamed(fw_user_serialize(given.loader().input_fn, recurse=True), [3, 3], 1)[0]
    except Exception as error:  # which the vendor may wrap
        return str(error)


def test_a_worker_refuses_rows_that_another_streams_too_and_a_short_batch(tracer):
    assert tracer.run(on_two_wafers, own_shard, True) == [[0, 2, 4, 1, 3, 5]]
    assert "Leave sharded=True out" in tracer.run(on_two_wafers, partial(shuffled, 3), True)[0]
    assert "drop_last" in tracer.run(on_two_wafers, partial(shuffled, 6, 20), False)[0]


def test_shards_do_not_resume_on_several_workers_for_a_wafer():
    position = Position([])
    assert list(position.counted([0])) == [0]
    with pytest.raises(ss.SetupError, match="cannot be resumed"):
        feed([], 2, position, sharded=True).check_workers(2, 2)


def test_a_short_last_batch_is_refused_before_a_cluster_starts():
    feed(partial(shuffled, 6, 20), 3).check_shapes(read=False)
    with pytest.raises(ss.PortabilityError, match="2 examples and not 6"):
        feed(partial(shuffled, 6, 20), 4).check_shapes(read=False)


WORKER = """
import importlib.util, sys
sys.path[:] = sys.argv[1:]
assert importlib.util.find_spec("samestep") is None
from cerebras.appliance.appliance_client import fw_user_deserialize
print([batch.item() for batch in fw_user_deserialize(input())()])
"""


def test_a_worker_needs_no_samestep_of_its_own(tmp_path):
    source = list(torch.arange(2).view(2, 1))
    loader = feed(source, 3).loader()
    others = [path for path in sys.path if path and not os.path.exists(f"{path}/samestep")]
    worker = subprocess.run(
        [sys.executable, "-I", "-S", "-c", WORKER, *others],
        input=fw_user_serialize(loader.input_fn, recurse=True),
        capture_output=True,
        text=True,
        cwd=tmp_path,
    )
    assert worker.stdout.strip() == "[0, 1, 0]", worker.stderr


def three_steps(backend, read):
    """The offline tracer stops after one step, unless it is told of more."""
    model = backend.prepare(nn.Linear(2, 1))
    optimizer = ss.SGD(model.parameters(), 0.1, momentum=0.9, backend=backend)

    @backend.step
    def step(x, y):
        (loss := (model(x) - y).square().mean()).backward()
        optimizer.step()
        optimizer.zero_grad()
        return {"loss": loss, "labels": y}

    for number, (x, y) in enumerate(backend.batches([(torch.ones(3, 2), torch.ones(3, 1))]), 1):
        backend.trace_id().run_context.num_steps = 3
        tensors = step(x, y) | {"the loop's labels": y, "a weight": model.weight}
        if number > 1:
            try:
                backend.on_host(print, tensors[read])
            except ss.PortabilityError as error:
                return number, error.findings[0].file, error.findings[0].reason
    return number, None, ""


def apart(backend, read):
    return forked(partial(three_steps, backend, read))


@pytest.mark.parametrize("read", ["loss", "labels"])
def test_a_result_can_first_be_read_after_the_first_step(tracer, read):
    assert tracer.run(apart, read) == [(3, None, "")]


@pytest.mark.parametrize(
    ("read", "reason"),
    [("the loop's labels", "later batch"), ("a weight", "checkpoint")],
)
def test_what_a_wafer_cannot_send_is_refused_at_its_line(tracer, read, reason):
    ((number, file, found),) = tracer.run(apart, read)
    assert (number, file) == (2, __file__) and reason in found


def test_the_configuration_is_sought_where_the_vendor_reads_it(tmp_path, monkeypatch):
    monkeypatch.setenv("CSCONFIG_PATH", str(path := tmp_path / "config"))
    monkeypatch.delenv("CEREBRAS_WAFER_SCALE_CLUSTER_DEFAULTS", raising=False)
    with pytest.raises(ss.SetupError, match="config is missing"):
        CerebrasBackend()
    clusters = [{"name": "one", "server": "", "authority": ""}]
    contexts = [{"name": "only", "cluster": "one"}]
    path.write_text(
        json.dumps({"currentContext": "only", "contexts": contexts, "clusters": clusters})
    )
    assert configuration_file() == load_cs_cluster_config()[0] == path
