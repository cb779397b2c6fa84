"""Averages dense gradients across ranks, once a step, and before `backward()` returns."""

from __future__ import annotations

import math
import weakref
import zlib
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from samestep._errors import DivergenceError
from samestep._warnings import warn
from samestep.distributed.fingerprints import checksum, differing, uncounted
from samestep.engine import torch_internals
from samestep.engine.config import StepConfig, reads_freely, shows_values
from samestep.engine.gradients import SPARSE_GRADIENT, GradientBuckets, Stamp, is_sparse

# An edit through `.data` leaves no trace, so at first all gradients are compared between the ranks.
# A loop repeats itself: if they differ then, they are compared for good.
_FULL_COMPARISONS = 4


class GradientAverager:
    """Leaves the mean over ranks in `.grad` as each window's last `backward()` returns.

    Averaging a mean again changes nothing, so where in doubt it exchanges once more.

    Args:
        source: gives the parameters as they are now, or None once their optimizer is gone.
    """

    def __init__(self, config: StepConfig, source: Callable[[], list[Tensor] | None]) -> None:
        self._backend, self._window = config.backend, config.accumulation_steps
        self._source, self._sharded = source, config.shard_state
        self._buckets = GradientBuckets(config.backend, config.fp16_exchange)
        self._hooked: dict[int, Tensor] = {}
        self._given: dict[int, Tensor] = {}  # by `source`, when it was last asked
        self._params: list[Tensor] = []  # those, less the ones that DDP averages
        self._running: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._warned = False
        self._full_comparisons: float = _FULL_COMPARISONS
        self.reset()

    def take_over(self, params: Iterable[Tensor]) -> None:
        """Have `backward()` call this for `params`, in place of any averager that it called."""
        for param in params:
            if param.is_floating_point() and param.is_leaf and not param.is_inference():
                _hook_of(param).averager, self._hooked[id(param)] = self, param

    def reset(self) -> None:
        """Begin a new window."""
        self._passes = 0
        self._averaged, self._dense = False, True
        self._stamps: dict[int, Stamp] = {}
        self._running.clear()
        torch_internals.restore_gradient_hooks(self._hooked.values())

    def ensure_averaged(self) -> None:
        """Exchange now, if the window was short or the gradients have been set by hand."""
        if self._follow_params() or not self._averaged:
            self._warn_of_early_edits()
            self._buckets.begin(self._params)
            self._exchange()
        # Even then, since another rank may have exchanged in `backward()` and edited afterwards.
        if self._dense and self._params and self._edited_apart():
            self._buckets.begin(self._params)
            self._exchange()
        self.accept_edits()
        if not self._dense:
            self.reset()
            raise RuntimeError(SPARSE_GRADIENT)

    def accept_edits(self) -> None:
        """Take the gradients as they are now for the ones that it left."""
        self._stamps = {id(param): Stamp.of(param) for param in self._params}

    def on_gradient(self, param: Tensor) -> None:
        """Hears that `backward()` has added to `param.grad`."""
        if (backward := torch_internals.current_backward()) not in self._running:
            if not self._running:  # else it is nested in one that is under way
                self._begin_pass(param)
            self._running[backward] = torch_internals.AfterBackward(self._end_pass)
        if self._passes + 1 >= self._window:
            self._buckets.arrive(param)

    def _begin_pass(self, first: Tensor) -> None:
        self._follow_params()
        if self._passes and self._window > 1:
            self._follow_clearing(first)
        self._averaged = False
        self._buckets.begin(self._params)

    def _end_pass(self) -> None:
        if self._running:
            self._running.clear()
            self._passes += 1
            if self._passes >= self._window:
                self._exchange()
            self.accept_edits()

    def _exchange(self) -> None:
        self._dense, self._averaged = self._buckets.finish(), True
        self.accept_edits()

    def _follow_params(self) -> bool:
        """Catch up with the optimizer's groups. Returns whether a parameter has joined them."""
        if (params := self._source()) is None:
            params = list((self._given | self._hooked).values())
        given, before = {id(param): param for param in params}, self._given
        if list(given) == list(before):
            return False
        departed = [self._hooked.pop(key) for key in self._hooked.keys() - given.keys()]
        stop_averaging(param for param in departed if averager_of(param) is self)
        joined = [param for key, param in given.items() if key not in before]
        self.take_over(param for param in joined if averager_of(param) is None)
        self._given = given
        wrapped = torch_internals.ids_under_ddp()  # only now, as a model may be wrapped last of all
        self._params = [param for key, param in given.items() if key not in wrapped]
        if len(self._params) < len(given) and not self._sharded:  # which needs its backend
            warn(
                "DistributedDataParallel already averages these gradients, so the optimizer "
                "does not. Leave out `backend=`, or the wrapper."
            )
        return bool(joined)

    def _follow_clearing(self, first: Tensor) -> None:
        """Begin a new window if `model.zero_grad()` or the like has cleared the gradients."""
        had = [
            (p, s) for p in self._params if (s := self._stamps.get(id(p))) and s.grad is not None
        ]
        others = [(param, stamp) for param, stamp in had if param is not first]
        if any(stamp.holds_for(param) for param, stamp in others):
            return
        left = [param.grad for param, _ in others if param.grad is not None]
        if others and (not left or shows_values(self._backend)):
            if not any(is_sparse(grad) or grad.any() for grad in left):
                self._passes = 0
        elif others or (had and not had[0][1].holds_for(first, additions=1)):
            self._passes = self._window  # there is no telling, so every pass now exchanges

    def _edited_apart(self) -> bool:
        """Whether `.grad` may have come to differ between the ranks since it was averaged.

        In-place edits are examined only where that costs no stall. Elsewhere they are taken
        for clipping, and if they were not, the replica check finds out.
        """
        backend, stamps = self._backend, [self._stamps[id(param)] for param in self._params]
        pairs = list(zip(self._params, stamps, strict=True))
        if reads_freely(backend):
            in_full = self._full_comparisons > 0
            edits = [
                (place, None if (g := param.grad) is None else is_sparse(g) or checksum(g, True))
                for place, (param, stamp) in enumerate(pairs)
                if in_full or not stamp.holds_for(param)
            ]
            apart = bool(differing(backend, [zlib.crc32(repr(edits).encode())], "gradient edits"))
            self._full_comparisons = math.inf if in_full and apart else self._full_comparisons - 1
            return apart
        replaced = any(param.grad is not stamp.grad for param, stamp in pairs)
        if not backend.capabilities.eager:  # then all ranks run the same code
            return replaced
        with uncounted(backend):
            everyone = backend.all_gather(backend.full((1,), replaced), name="gradient edits")
        if replaced and not everyone.all():
            raise DivergenceError(
                "Only some ranks replaced `.grad` after `backward()`, so the others have gone on "
                "with the old mean. Do so on every rank, or add to the loss instead."
            )
        return replaced

    def _warn_of_early_edits(self) -> None:
        stamps = ((param, self._stamps.get(id(param))) for param in self._params)
        edited = any(s and p.grad is s.grad and not s.holds_for(p) for p, s in stamps)
        if not self._passes:  # set by hand, or by a pass that no hook of ours saw
            ours = [p for p in self._params if p.grad is not None and averager_of(p) is self]
            edited = bool(ours) and all(Stamp.of(param).version for param in ours)
        if edited and not (self._averaged or self._warned):
            self._warned = True
            warn(
                "`.grad` was changed while each rank still had its own, since the optimizer had "
                f"seen {self._passes} of accumulation_steps={self._window} backward passes. If "
                "that was clipping, call `optimizer.average_gradients()` first, or use "
                "`max_grad_norm=`."
            )


class _Hook:
    """A parameter's one hook. It keeps its averager alive, or ranks would lose it at odd times."""

    averager: GradientAverager | None = None

    def __call__(self, param: Tensor) -> None:
        if self.averager is not None:
            self.averager.on_gradient(param)


def _hook_of(param: Tensor) -> _Hook:
    if (hook := _existing_hook(param)) is None:
        hook, trained = _Hook(), param.requires_grad
        with torch.inference_mode(False):  # a frozen one takes no hook, but keeps one for later
            param.requires_grad_().register_post_accumulate_grad_hook(hook)
        param.requires_grad_(trained)
    return hook


def _existing_hook(param: Tensor) -> _Hook | None:
    return next((h for h in torch_internals.gradient_hooks(param) if isinstance(h, _Hook)), None)


def averager_of(param: Tensor) -> GradientAverager | None:
    """The averager that `backward()` calls for `param`, if any."""
    hook = _existing_hook(param)
    return hook.averager if hook else None


def stop_averaging(params: Iterable[Tensor]) -> None:
    """Leave these parameters' gradients as each rank computes them."""
    for param in params:
        if hook := _existing_hook(param):
            hook.averager = None
