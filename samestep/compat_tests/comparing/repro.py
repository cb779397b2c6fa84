"""Writes a small program that shows one faulty call, for its vendor."""

from __future__ import annotations

import base64
import math
import shutil
import subprocess
import textwrap
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.backends.base import Backend
from samestep.backends.registry import import_path
from samestep.compat_tests.comparing.referee import Ruling, function_at
from samestep.compat_tests.comparing.results import Culprit
from samestep.distributed.launchers import outside_any_job
from samestep.utils.tempdirs import plain_folder
from samestep.utils.trees import tensors_in

_LARGEST_INLINE = 64_000  # bytes
_SHOWN = "Tensor-likes are not close", "Scalars are not close", "attribute 'shape' do not match"


class SavedCall(NamedTuple):
    """`body` is the source of a function of the tensors in the file `data`."""

    data: Path
    body: str
    allowed: float
    device: str
    packages: list[str]
    backend_class: tuple[str, str]


def save_call(ruling: Ruling, backend: Backend, folder: Path) -> SavedCall:
    call = ruling.call
    numbers = {id(tensor): number for number, tensor in enumerate(call.tensors)}
    tensors = [tensor.detach().clone() for tensor in call.tensors]
    torch.save(
        {"inputs": tensors, "expected": ruling.expected.clone()}, data := folder / "repro.pt"
    )

    def text(value: Any) -> str:
        if isinstance(value, Tensor):
            return f"x[{numbers[id(value)]}]"
        if isinstance(value, list | tuple):
            items = ", ".join(map(text, value))
            return (
                f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
            )
        if isinstance(value, slice):
            return f"slice{text((value.start, value.stop, value.step))}"
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        return "device" if isinstance(value, torch.device) else repr(value)

    arguments = [*map(text, call.args), *(f"{k}={text(v)}" for k, v in call.kwargs.items())]
    lines = [f"y = {call.path}({', '.join(arguments)})"]
    if call.autocast is not None:
        lines = [f"with torch.autocast(device.type, {call.autocast}):", f"    {lines[0]}"]
    copy = call.mapped(lambda tensor: tensor.detach().clone())
    try:
        result = function_at(call.path)(*copy.args, **copy.kwargs)
    except RuntimeError:  # its dtypes go together only under autocast
        result = ruling.expected
    count = len(list(tensors_in(result)))
    results = ["y"] if isinstance(result, Tensor) else [f"y[{index}]" for index in range(count)]
    if call.cotangents is None:
        results += [text(call.tensors[index]) for index in call.wanted]
        lines.append(f"return {results[ruling.position]}")
    else:
        leaf = text(call.tensors[call.wanted[ruling.position]])
        outputs = ", ".join((results or ["x[0]"])[index] for index in call.cotangents)
        lines[0:0] = [f"leaf = {leaf}.requires_grad_()", f"{leaf} = leaf.clone()"]
        weights = text(list(call.cotangents.values()))
        lines.append(f"return torch.autograd.grad([{outputs}], leaf, {weights})[0]")
    packages = [name for name in backend.versions() if name != "torch" and name.isidentifier()]
    cls = import_path(backend.name)
    allowed = ruling.allowed * ruling.scale
    return SavedCall(data, "\n".join(lines), allowed, str(backend.device), packages, cls)


def write(path: Path, call: SavedCall, culprit: Culprit, python: str, limit: float) -> str:
    """Write the plainest program that shows the fault when it is run, and say what it needs."""
    if call.data.stat().st_size > _LARGEST_INLINE:
        shutil.copyfile(call.data, data := path.with_name(f"{path.name}.pt"))
        load, files = (
            'torch.load(__file__ + ".pt", weights_only=True)',
            f"{path}, with {data.name},",
        )
    else:
        lines = textwrap.wrap(base64.b64encode(call.data.read_bytes()).decode(), 96)
        encoded = "".join(f'    "{line}"\n' for line in lines)
        load, files = (
            f"torch.load(io.BytesIO(base64.b64decode(\n{encoded})), weights_only=True)",
            str(path),
        )
    for through_backend in (False, True):
        path.write_text(_program(call, culprit, load, through_backend), "utf-8")
        if _shows_fault(path, python, limit):
            needs = "through the backend's class" if through_backend else "without samestep"
            return f"{files} shows the fault {needs}."
    path.write_text(_program(call, culprit, load, False), "utf-8")
    return f"{files} has the call, but did not show the fault. That may rest on earlier calls."


def _program(call: SavedCall, culprit: Culprit, load: str, through_backend: bool) -> str:
    module, name = call.backend_class
    if through_backend:
        imports = [f"from {module} import {name}"]
        device = f"backend = {name}()\ndevice = backend.device"
        result = "with backend.mending():\n    actual = backend.step(call)(inputs)"
    else:
        imports = [f"import {package}" for package in call.packages]
        device, result = f"device = torch.device({call.device!r})", "actual = call(inputs)"
    about = f"{culprit.operation} is wrong on {culprit.backend}, in the {culprit.phase} pass."
    parts = [
        f"# {about!a}\n# The expected values are torch's on a CPU, in float64 where it has that.",
        "\n".join([*["import base64\nimport io\n"] * ("base64" in load), "import torch", *imports]),
        f"{device}\n",
        f"def call(x):\n{textwrap.indent(call.body, '    ')}\n",
        f"data = {load}",
        f'inputs, expected = [x.to(device) for x in data["inputs"]], data["expected"]\n{result}\n'
        "torch.testing.assert_close(\n"
        "    actual.cpu().to(expected.dtype), expected, "
        f"rtol=0, atol={call.allowed:.3g}, equal_nan=True\n)\n",
    ]
    return "\n\n".join(parts)


def _shows_fault(path: Path, python: str, limit: float) -> bool:
    with plain_folder() as folder:  # where a vendor leaves its dumps
        env = outside_any_job() | {"TMPDIR": folder}
        try:
            done = subprocess.run(
                [python, path.resolve()], capture_output=True, env=env, timeout=limit, check=False
            )
        except subprocess.TimeoutExpired:
            return False
    return any(words.encode() in done.stderr for words in _SHOWN)
