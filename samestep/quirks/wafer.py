"""What a wafer cannot do, since it replays its first step and sends the host little.

Cerebras and strict both raise these findings.
"""

from __future__ import annotations

import contextlib
import itertools
import pickle
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from samestep.data.batch_tree import tensor_nodes
from samestep.data.digests import shapes_in
from samestep.quirks.findings import CEREBRAS, Finding
from samestep.utils.callers import Site, definition_site
from samestep.utils.trees import leaves, tensors_in

_BETWEEN_RUNS = (
    "End the training loop, evaluate, and start another: "
    "`for _ in range(rounds): for batch in backend.batches(..., steps=N): ...; evaluate()`."
)


def carried_by(modules: Iterable[nn.Module], optimizers: Iterable[Any]) -> Iterator[Tensor]:
    """What stays on a wafer from step to step, given all the modules of the prepared models."""
    for module in modules:
        yield from (*module.parameters(recurse=False), *module.buffers(recurse=False))
    for optimizer in optimizers:
        params = [group["params"] for group in optimizer.param_groups]
        yield from tensors_in([params, optimizer.state, optimizer.state_store.shared])


def batch_read(site: Site) -> Finding:
    reason = (
        "The host reads a later batch of the loop. A cluster's workers feed the wafer directly, "
        "and the loop itself only repeats the first batch."
    )
    fix = "Return what you need of the batch, such as its labels, from the step, and read that."
    return Finding("host-read", *site, reason, fix, (CEREBRAS,))


def state_read(site: Site) -> Finding:
    reason = (
        "The host reads a weight, a buffer or an optimizer's state inside a loop over `batches`, "
        "but a wafer hands those over only for a checkpoint."
    )
    fix = (
        "Return a `clone()` or a summary of it from the step, save it with `samestep.save`, "
        "or read it after the loop."
    )
    return Finding("host-read", *site, reason, fix, (CEREBRAS,))


def late_read(site: Site) -> Finding:
    reason = (
        "The step does not return this tensor, and it was not read with the loop's first batch, "
        "which fixes what a wafer sends to the host."
    )
    fix = "Return it from the step, alone or in a tuple, a list or a dict."
    return Finding("host-read", *site, reason, fix, (CEREBRAS,))


def lost_update(site: Site) -> Finding:
    reason = (
        "The step updates a tensor that belongs neither to a prepared model nor to an "
        "optimizer. A wafer carries no other, so every step would start from its first value."
    )
    fix = (
        "For an average of the weights, use `samestep.EMA`. Otherwise register it as a buffer of "
        "a model, before `prepare`, and update it in place. "
        "For a running total, add to a whole tensor, and no part of one, after `optimizer.step()`."
    )
    return Finding("late-state", *site, reason, fix, (CEREBRAS,))


def nested_run(site: Site) -> Finding:
    reason = "A loop over `batches` is inside another, but Cerebras runs one at a time."
    return Finding("python-state", *site, reason, _BETWEEN_RUNS, (CEREBRAS,))


def cut_short(site: Site) -> Finding:
    reason = (
        "This loop was left before its last batch, and the program then goes on to use the "
        "weights. Cerebras ends such a run without taking them from the wafer."
    )
    fix = (
        "Give the loop only the batches that it is to take, by `steps=`, a `Subset` or a sampler's "
        "`num_samples`. To stop early, decide between two loops."
    )
    return Finding("loop", *site, reason, fix, (CEREBRAS,))


def unmarked_update(site: Site) -> Finding:
    reason = "`optimizer.step()` is called outside a loop over `batches`, which Cerebras refuses."
    fix = "Call it in a loop over `backend.batches(loader)`."
    return Finding("python-state", *site, reason, fix, (CEREBRAS,))


def frozen_draw(site: Site) -> Finding:
    reason = "The step draws from `random` or `numpy.random`, and a wafer would keep that one draw."
    fix = "Draw on the device, as `torch.rand_like(x)` does, or in the loader."
    return Finding("python-state", *site, reason, fix, (CEREBRAS,))


def other_shape(site: Site, difference: str) -> Finding:
    reason = f"{difference}, but a wafer runs one graph for all the batches of a loop."
    fix = "Pad every batch to one length, and leave out a short last one with `drop_last=True`."
    return Finding("dynamic-shape", *site, reason, fix, (CEREBRAS,))


def unfit_batch(site: Site, cause: str) -> Finding:
    reason = f"{cause}. A cluster's workers stream only rows of tensors, in lists and dicts."
    fix = "Have the collate function give just those, each with one row for each example."
    return Finding("host-tensor", *site, reason, fix, (CEREBRAS,))


def _streamed(value: object) -> Iterator[Tensor]:
    """The tensors that the vendor's input pipeline finds."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict | UserDict):
        for item in value if isinstance(value, list | tuple) else value.values():
            yield from _streamed(item)


def _fault_of(batch: Any) -> str | None:
    """Why no wafer could be fed such a batch."""
    streamed = list(_streamed(batch))
    for node in tensor_nodes(batch):
        if not any(node.value is tensor for tensor in streamed):
            return f"{node.path} is inside an object"
    if len(rows := {len(tensor) if tensor.ndim else 1 for tensor in streamed}) > 1:
        return f"The batch's tensors have {sorted(rows)} rows"
    return None if streamed else "The batch has no tensor"


def _fixed_parts(batch: Any) -> dict[object, object]:
    """What the loop's batch keeps from the first on a wafer: dtypes, and all that is no tensor."""
    parts: dict[object, object] = {}
    for path, leaf in leaves(batch):
        with contextlib.suppress(Exception):  # what cannot be pickled cannot be compared
            parts[path] = leaf.dtype if isinstance(leaf, Tensor) else pickle.dumps(leaf)
    return parts


def watching_calls(
    models: Iterable[nn.Module], callback: Callable[[nn.Module, nn.Module], None]
) -> contextlib.AbstractContextManager[object]:
    """In the block, `callback(model, module)` precedes each call of a model or a submodule."""
    owners = {id(module): model for model in models for module in model.modules()}

    def before_call(module: nn.Module, args: object) -> None:
        if id(module) in owners:
            callback(owners[id(module)], module)

    return register_module_forward_pre_hook(before_call)


class ReplayedLoop:
    """One loop over `batches`. Only its first iteration is traced, so that must do everything.

    Attributes:
        updated: an optimizer has stepped.
    """

    def __init__(self) -> None:
        self.updated = False
        self._is_first = True
        self._traced: set[Site] = set()
        self._left_gradients: Site | None = None
        self._shapes: dict[str, tuple[int, ...]] | None = None
        self._fixed: dict[Any, object] = {}

    def reshaped(self, batch: Any, site: Site) -> list[Finding]:
        """The finding for a batch that a wafer cannot take as its first, or after its first."""
        shapes, fixed = shapes_in(batch), _fixed_parts(batch)
        if self._shapes is None:
            self._shapes, self._fixed = shapes, fixed
            return [unfit_batch(site, fault) for fault in filter(None, [_fault_of(batch)])]
        if shapes == (first := self._shapes):
            paths = (key for key in self._fixed | fixed if self._fixed.get(key) != fixed.get(key))
            names = ("batch" + "".join(f"[{key!r}]" for key in path) for path in paths)
            cause = "{} changes between batches, and is no tensor of one dtype"
            return [unfit_batch(site, cause.format(name)) for name in itertools.islice(names, 1)]
        path = next(path for path in first | shapes if first.get(path) != shapes.get(path))
        change = f"has shape {first.get(path)} in the first batch and {shapes.get(path)} later"
        return [other_shape(site, f"{path} {change}")]

    @contextlib.contextmanager
    def stepping(
        self, function: Callable[..., object], optimizers: Iterable[Any]
    ) -> Iterator[None]:
        """Wraps each call of a step."""
        if not self._is_first:
            yield
            return
        self._traced.add(definition_site(function))
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        before = [(param, param.grad) for group in groups for param in group["params"]]
        versions = [None if grad is None else grad._version for _, grad in before]  # noqa: SLF001
        yield
        for (param, old), version in zip(before, versions, strict=True):
            new = param.grad
            if new is not None and (new is not old or new._version != version):  # noqa: SLF001
                self._left_gradients = definition_site(function)
                return

    def untraced(self, function: Callable[..., object]) -> list[Finding]:
        """The finding for a step that is first called too late, if this is one."""
        site = definition_site(function)
        if self._is_first or site in self._traced:
            return []
        reason = "The step did not run with the loop's first batch, so a wafer would never run it."
        return [Finding("python-state", *site, reason, _BETWEEN_RUNS, (CEREBRAS,))]

    def end_iteration(self) -> list[Finding]:
        """The finding for a first iteration that computed gradients and never used them."""
        was_first, self._is_first = self._is_first, False
        if not was_first or self.updated or self._left_gradients is None:
            return []
        reason = (
            "With the first batch the step left gradients, and `optimizer.step()` was never "
            "reached. A wafer would repeat just that, and never train."
        )
        fix = (
            "Step the optimizer with every batch. To accumulate, split a larger batch inside the "
            "step, or leave it unmarked and pass `accumulation_steps=`. If the gradients are not "
            "for training, end the step with `zero_grad()`."
        )
        return [Finding("python-state", *self._left_gradients, reason, fix, (CEREBRAS,))]
