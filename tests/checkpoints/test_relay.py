"""One run through all the real stacks."""

import re
import sys

import pytest
import torch
import torch.nn.functional as F

import samestep as ss
from examples import relay
from tests.support import ROOT, env_python, run


@pytest.fixture(scope="module")
def relayed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("relay") / "checkpoints"
    vendors = ["--xla", env_python("xla"), "--cerebras", env_python("cerebras")]
    script = ROOT / "examples" / "relay.py"
    done = run(sys.executable, script, *vendors, "--folder", folder, cwd=folder.parent, timeout=900)
    return folder, done.stdout


def test_every_stack_took_its_leg(relayed):
    assert re.findall(r"to step +(\d+): (.+),", relayed[1]) == [
        ("8", "1 x cpu"),
        ("16", "2 x horovod"),
        ("24", "1 x xla"),
        ("32", "1 x cerebras:cpu"),
        ("40", "1 x cpu"),
    ]


@pytest.mark.parametrize("name", ["adamw", "lars"])
def test_it_ends_where_a_run_without_checkpoints_does(relayed, name):
    net, loaded = relay.make_net(), relay.make_net()
    optimizer = relay.OPTIMIZERS[name](net.parameters())
    for points, labels in relay.make_loader(0, 40):
        optimizer.zero_grad()
        (loss := F.cross_entropy(net(points), labels)).backward()
        optimizer.step()
    assert loss < 0.5
    ss.load(relayed[0] / name, loaded)
    torch.testing.assert_close(loaded.state_dict(), net.state_dict(), rtol=0, atol=1e-4)
