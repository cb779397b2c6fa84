"""What the tests share."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).resolve().parent.parent
SHAPES = {"matrix": (4, 5), "bias": (4,), "kernel": (3, 2, 2, 2), "scale": ()}


def require(present, lack):
    """Skip the test unless the machine has what it needs. In CI, fail it."""
    if not present:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(lack)


def env_python(name):
    """The interpreter of another environment."""
    return env_program(name, "python")


def env_program(name, program):
    path = ROOT / ".envs" / name / "bin" / program
    require(path.exists(), f"there is no .envs/{name}")
    return path


def run(*command, status=0, env=None, cwd=None, timeout=400):
    """Run a command, and check its exit status."""
    done = subprocess.run(
        [str(part) for part in command],
        capture_output=True,
        text=True,
        timeout=timeout,
        cwd=cwd,
        env=os.environ | (env or {}),
    )
    assert done.returncode == status, f"{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done


def importing_from(*folders):
    """The environment of a command that is to find modules in `folders` first."""
    path = [*map(str, folders), os.environ.get("PYTHONPATH")]
    return {"PYTHONPATH": os.pathsep.join(filter(None, path))}


def use_awkward_tmpdir(parent, monkeypatch):
    """Make TMPDIR too long for a socket, and full of what a URL or a shell would misread."""
    folder = parent / "andré's files %20 ?a=b #1 $HOME;" / ("long" * 30)
    folder.mkdir(parents=True)
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", None)
    return folder


def samestep(*arguments, python=sys.executable, **how):
    return run(python, "-m", "samestep", *arguments, **how)


def samestep_json(*arguments, **how):
    return json.loads(samestep(*arguments, "--json", **how).stdout)


def random_tensors(seed, shapes=SHAPES, dtype=torch.float32):
    """Values that float32 holds exactly, so that a float64 twin starts from the same ones."""
    generator = torch.Generator().manual_seed(seed)
    return {
        name: torch.randn(shape, generator=generator).to(dtype) for name, shape in shapes.items()
    }


def parameters(seed=0, shapes=SHAPES, dtype=torch.float32):
    return [torch.nn.Parameter(value) for value in random_tensors(seed, shapes, dtype).values()]


def set_gradients(params, seed):
    grads = random_tensors(seed, dict(enumerate(param.shape for param in params)))
    for param, grad in zip(params, grads.values(), strict=True):
        param.grad = grad.to(param.device, param.dtype)


def take_steps(optimizer, seeds):
    """One step for each seed, on gradients that depend only on the seed and the shapes."""
    params = [param for group in optimizer.param_groups for param in group["params"]]
    for seed in seeds:
        set_gradients(params, 1000 + seed)
        optimizer.step()


def assert_agree(ours, reference):
    """The library's standard for float32 against float64."""
    torch.testing.assert_close(ours, reference, rtol=1e-5, atol=1e-6, check_dtype=False)


def assert_identical(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def state_of(optimizer):
    """A copy of every weight and state tensor."""
    return [
        {"weight": param.detach().clone(), **{name: t.clone() for name, t in state.items()}}
        for param, state in optimizer.state.items()
    ]
