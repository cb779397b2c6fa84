"""Format 2 holds tensors in pieces. Every later version must open the sample as this one does.

`python -m tests.core.test_format_2 FOLDER` writes such a sample, on three ranks.
"""

import itertools
import json
import random
import shutil
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.checkpoint.format import manifest
from samestep.state.pieces import LocalShard
from samestep.state.regions import Region, Tiling, copy_overlap
from tests.support import assert_identical

SAMPLE = Path(__file__).with_name("samples") / "format-2"
WEIGHT, BIAS = torch.arange(20.0).view(4, 5), torch.arange(4.0)
FLAT = torch.arange(14.0, dtype=torch.bfloat16).view(2, 7)


def write_sample(backend, path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    model = nn.Linear(5, 4)
    model.load_state_dict({"weight": WEIGHT, "bias": BIAS})
    fully_shard(model, mesh=init_device_mesh("cpu", (3,)))
    optimizer = ss.SGD(model.parameters(), lr=0.0625, momentum=0.5)
    for param in model.parameters():
        param.grad = param.detach() * 8
    optimizer.step()
    start, stop = 5 * backend.rank, min(5 * backend.rank + 5, 14)
    piece = LocalShard(FLAT.shape, Region.flat(start, stop), FLAT.view(-1)[start:stop])
    ss.save(path, model, optimizer, notes={"flat": piece})


def test_the_sample_opens_whole_on_one_rank():
    model, notes = nn.Linear(5, 4), {}
    optimizer = ss.SGD(model.parameters(), lr=1.0)
    ss.load(SAMPLE, model, optimizer, notes=notes)
    assert_identical([model.weight, model.bias, notes["flat"]], [WEIGHT / 2, BIAS / 2, FLAT])
    assert_identical(optimizer.state[model.weight]["momentum_buffer"], WEIGHT * 8)
    assert type(notes["flat"]) is torch.Tensor


EDITS = {
    "a gap": lambda content: content["tilings"][0]["pieces"].pop(),
    "an overlap": lambda content: content["tilings"][0]["pieces"][1].update(
        axes=[[[0, 2]], [[0, 5]]]
    ),
    "a rank without it": lambda content: content["tilings"][0]["pieces"][1].update(rank=2),
    "another dtype": lambda content: content["tilings"][0].update(dtype="F16"),
    "no axes": lambda content: content["tilings"][0]["pieces"][0].update(axes=[1]),
    "no tiling": lambda content: content["sharded"].pop("model/weight"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_pieces_that_do_not_make_the_whole_are_refused(tmp_path, edit):
    file = shutil.copytree(SAMPLE, tmp_path / "run") / manifest.NAME
    EDITS[edit](content := json.loads(file.read_text()))
    file.write_bytes(manifest.sign(json.dumps(content).encode()))
    before = (model := nn.Linear(5, 4)).bias.clone()
    with pytest.raises(ss.CheckpointError, match="is malformed"):
        ss.load(file.parent, model)
    assert_identical(model.bias, before)


def random_cut(whole, draw):
    """Regions that tile `whole`, each with its entries as plain indexing gives them."""

    def stripes(size):
        edges = [0, *sorted(draw.sample(range(1, size), min(3, size - 1))), size]
        runs = list(itertools.pairwise(edges))
        return [tuple(half) for half in (runs[::2], runs[1::2]) if half]

    source = whole.reshape(-1) if draw.random() < 0.5 or not whole.ndim else whole
    for axes in itertools.product(*map(stripes, source.shape)):
        entries = source
        for dim, runs in enumerate(axes):
            entries = torch.cat([entries.narrow(dim, a, b - a) for a, b in runs], dim)
        yield Region(axes), entries


@pytest.mark.parametrize("shape", [(), (9,), (5, 7), (3, 1, 4), (4, 3, 2, 5)])
def test_any_cut_maps_onto_any_other(shape):
    whole, draw = torch.randn(shape), random.Random(0)
    for _ in range(8):
        stored = list(random_cut(whole, draw))
        tiling = Tiling(whole.dtype, shape, dict(enumerate(region for region, _ in stored)))
        assert tiling.is_exact()
        for region, expected in random_cut(whole, draw):
            found = torch.full(region.shape, torch.nan)
            for rank in tiling.ranks_for(region):
                copy_overlap(shape, region, found, *stored[rank])
            assert_identical(found, expected)


if __name__ == "__main__":
    ss.launch(write_sample, "cpu", 3, (Path(sys.argv[1]).resolve(),))
