"""One run through all the real stacks."""

import re
import sys

import pytest
import torch
import torch.nn.functional as F

import samestep as ss
from examples import relay
from tests.support import ROOT, env_python, run

LEGS = {
    "plain": [
        ("8", "1 x cpu"),
        ("16", "2 x horovod"),
        ("24", "1 x xla"),
        ("32", "1 x cerebras:cpu"),
        ("40", "1 x cpu"),
    ],
    "sharded": [
        ("6", "1 x cpu"),
        ("12", "3 x cpu with shard_state"),
        ("18", "2 x horovod with shard_state"),
        ("24", "2 x cpu with FSDP2"),
        ("30", "1 x xla:spmd with shard_state"),
        ("36", "1 x cerebras:cpu"),
    ],
}


@pytest.fixture(scope="module", params=LEGS)
def relayed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("relay") / "checkpoints"
    vendors = ["--xla", env_python("xla"), "--cerebras", env_python("cerebras")]
    flags = [*vendors, "--folder", folder] + ["--sharded"] * (request.param == "sharded")
    done = run(
        sys.executable, ROOT / "examples" / "relay.py", *flags, cwd=folder.parent, timeout=900
    )
    return folder, done.stdout, LEGS[request.param]


def test_every_stack_took_its_leg(relayed):
    assert re.findall(r"to step +(\d+): (.+),", relayed[1]) == relayed[2]


@pytest.mark.parametrize("name", ["adamw", "lars"])
def test_it_ends_where_a_run_without_checkpoints_does(relayed, name):
    net, loaded = relay.make_net(), relay.make_net()
    optimizer = relay.OPTIMIZERS[name](net.parameters())
    for points, labels in relay.make_loader(0, int(relayed[2][-1][0])):
        optimizer.zero_grad()
        (loss := F.cross_entropy(net(points), labels)).backward()
        optimizer.step()
    assert loss < 0.5
    ss.load(relayed[0] / name, loaded)
    torch.testing.assert_close(loaded.state_dict(), net.state_dict(), rtol=0, atol=1e-5)
