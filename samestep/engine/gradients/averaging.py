"""Averages dense gradients across ranks, once a step, and before anything uses them."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from samestep._errors import DivergenceError
from samestep.distributed import store_barrier
from samestep.distributed.fingerprints import checksum, differing, uncounted
from samestep.engine.config import StepConfig, can_read_values, reads_without_sync
from samestep.engine.gradients import ddp, watched
from samestep.engine.gradients.dense import SPARSE_GRADIENT, GradientBuckets, Stamp, is_sparse
from samestep.utils import torch_internals
from samestep.utils.callers import warn

_EARLY_EDIT = (
    "`.grad` was changed in place while each rank had its own, after it was set by hand or through "
    "another view of its memory, so a clip would not be that of the mean. Before any clip, set the "
    "gradients with `torch.autograd.backward(params, grads)`, or call a samestep optimizer's "
    "`average_gradients()`. Or assign finished ones, as in `param.grad = grad.clone()`. No weight "
    "or state has changed."
)
_clones = WeakIdKeyDictionary()


class GradientAverager:
    """Leaves the mean over ranks in `.grad` as each window's last `backward()` returns.

    Until then `.grad` is guarded: any use of it triggers the exchange first. Averaging a mean again
    changes nothing, so in case of doubt the gradients are exchanged once more.

    Args:
        source: gives the parameters as they are now, or None once their optimizer is gone.
    """

    def __init__(self, config: StepConfig, source: Callable[[], list[Tensor] | None]) -> None:
        self._backend, self._window = config.backend, config.accumulation_steps
        self._source = source
        self._warns_of_ddp = not config.shard_state  # which needs `backend=` even under DDP
        self._buckets = GradientBuckets(config.backend, config.fp16_exchange)
        self._hooked: dict[int, Tensor] = {}
        self._given: dict[int, Tensor] = {}  # what `source` last gave
        self._elsewhere: set[int] = set()  # parameters that a wrapper averaged in the last pass
        self._params: list[Tensor] = []  # the others
        self._running: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self._guard: Any = type("LocalGradient", (watched.Guarded,), {"on_use": self._on_use})
        self._local = False  # whether `.grad` is this rank's own
        ddp.watch_ddp()
        self.reset()

    def take_over(self, params: Iterable[Tensor]) -> None:
        """Have `backward()` call this for `params`, in place of any averager that it called."""
        taken = {id(param): param for param in filter(can_have_gradient, params)}
        for param in taken.values():
            hook_of(param).owner = self
        self._hooked |= taken
        ddp.end_claims(taken.keys())  # no hook of ours saw whether DDP has finished with them

    def reset(self) -> None:
        """Begin a new window of accumulation."""
        if self._local:
            watched.guard(self._grads(), self._guard)
        self._passes, self._averaged, self._local = 0, False, False
        self._sparse: list[Tensor] = []
        self._stamps: dict[int, Stamp] = {}
        self._running.clear()
        torch_internals.restore_gradient_hooks(self._hooked.values())

    def ensure_averaged(self, asked: bool = False) -> None:
        """Exchange now, if the window was short or the gradients have been set by hand.

        `.grad` is left unguarded. If the user has `asked`, earlier edits of hand-set gradients
        count as each rank's own.
        """
        joined, in_hook = self._follow_params(self._elsewhere), torch_internals.in_backward()
        edited_early = not in_hook and self._was_edited_early(asked)
        if joined or in_hook or not self._averaged:
            self._exchange_again()
        # Check regardless: another rank may have exchanged in `backward()` and edited afterwards.
        if not self._sparse and self._params and self._is_outdated(edited_early):
            self._exchange_again()
        watched.release(self._grads())
        if self._sparse:
            self.reset()
            raise RuntimeError(SPARSE_GRADIENT)

    def accept_edits(self) -> None:
        """Treat the gradients as they are now as unedited."""
        with torch_internals.without_subclasses():
            self._stamps = {id(param): Stamp.of(param) for param in self._params}
        if self._local or reads_without_sync(self._backend):
            watched.guard(self._grads(), self._guard if self._local else watched.UntouchedMean)

    def on_gradient(self, param: Tensor, final: bool) -> None:
        """Called once `backward()` has added to `param.grad`. Unless `final`, more hooks follow."""
        if (backward := torch_internals.current_backward()) not in self._running:
            if not self._running:  # else it is nested in one that is under way
                self._begin_pass(param)
            self._running[backward] = torch_internals.AfterBackward(self._end_pass)
        self._reached.add(id(param))
        watched.release([param.grad])
        if final and self._passes + 1 >= self._window:
            self._buckets.arrive(param)

    def _begin_pass(self, first: Tensor) -> None:
        self._follow_params(self._averaged_elsewhere(first))
        if not self._is_guarding():  # the gradients were averaged, or cleared in some way
            self._passes = 0
        self._averaged, self._reached = False, set[int]()
        self._buckets.begin(self._params)

    @torch_internals.hidden_from_dynamo
    def _end_pass(self) -> None:
        if self._running:
            self._running.clear()
            ddp.end_claims(self._reached)
            self._passes, self._local = self._passes + 1, True
            self._adopt_new_gradients()
            if self._passes >= self._window:
                self._exchange()
            self.accept_edits()

    def _exchange_again(self) -> None:
        self._adopt_new_gradients()
        self._buckets.begin(self._params)
        self._exchange()
        self.accept_edits()

    def _exchange(self) -> None:
        self._sparse, self._averaged, self._local = self._buckets.finish(), True, False
        share_buffers(self._params)

    def _adopt_new_gradients(self) -> None:
        for param in () if self._backend.capabilities.eager else self._params:
            # XLA keeps an expanded gradient as it comes, and writing into one goes wrong.
            if _is_unguarded(grad := param.grad) and grad not in _clones and not is_sparse(grad):
                param.grad = grad.clone()
                _clones[param.grad] = True
        watched.release(self._grads())

    @contextlib.contextmanager
    def _on_use(self, name: str, used: list[Tensor], args: Any) -> Iterator[None]:
        if name in ("zero_", "_foreach_zero_"):
            watched.release(used)
        elif not torch_internals.in_backward():  # as under DDP, hooks see what this rank has
            self._average_for_use(used)
        yield

    def _average_for_use(self, used: list[Tensor]) -> None:
        if self._backend.capabilities.eager:  # else all ranks run one graph
            store_barrier.require_every_rank(
                self._backend,
                f"`.grad` of {len(self._params)} parameters holds only this rank's gradient, under "
                "shard_state or within a window of accumulation. Using it fetches the mean",
                "Use it on every rank, or call `optimizer.average_gradients()` on all first.",
            )
        if not set(map(id, used)).isdisjoint(map(id, self._grads())):
            self.ensure_averaged()
        for grad in used:
            if isinstance(grad, self._guard):  # it has been taken out of `.grad`
                watched.release([grad])
                grad.detach().copy_(self._backend.all_reduce(grad, "mean", name="a kept gradient"))

    def _grads(self) -> list[Tensor | None]:
        return [param.grad for param in self._params]

    def _is_guarding(self) -> bool:
        return any(isinstance(param.grad, self._guard) for param in self._params)

    def _averaged_elsewhere(self, first: Tensor) -> set[int]:
        claimed = ddp.claimed_by_ddp()
        if self._warns_of_ddp and id(first) in claimed:
            self._warns_of_ddp = False
            warn(
                "DistributedDataParallel already averages these gradients, so the optimizer "
                "does not. Leave out `backend=`, or the wrapper."
            )
        return claimed

    def _follow_params(self, elsewhere: set[int]) -> bool:
        """Catch up with the optimizer's groups. Returns whether a parameter has joined them."""
        if (params := self._source()) is None:
            params = list((self._given | self._hooked).values())
        given, before = {id(param): param for param in params}, self._given
        if list(given) == list(before) and elsewhere == self._elsewhere:
            return False
        departed = [self._hooked.pop(key) for key in self._hooked.keys() - given.keys()]
        for param in departed:
            if averager_of(param) is self:
                hook_of(param).owner = None
        joined = [param for key, param in given.items() if key not in before]
        self.take_over(param for param in joined if averager_of(param) is None)
        self._given, self._elsewhere = given, elsewhere
        self._params = [param for key, param in given.items() if key not in elsewhere]
        return bool(joined)

    def _was_edited_early(self, asked: bool) -> bool:
        """Whether this rank's own gradients were changed where no guard could see it."""
        backend, stamps = self._backend, self._stamps.values()
        if asked or self._passes or self._averaged or self._is_guarding():
            guarded = (stamp for stamp in stamps if isinstance(stamp.grad, self._guard))
            with torch_internals.without_subclasses():
                return any(stamp.is_outdated() for stamp in guarded)
        watched.release(grads := [g for g in self._grads() if g is not None and not is_sparse(g)])
        if not (grads and all(map(torch_internals.version_of, grads))):  # a clip changes them all
            return False
        if not can_read_values(backend):
            return True
        return any(grad.any() for grad in grads) and self._differ()

    def _is_outdated(self, edited_early: bool) -> bool:
        """Whether `.grad` may have diverged between the ranks since the last exchange.

        In-place edits of the mean are examined only where that costs no stall. Elsewhere they are
        assumed to be clipping, and if they were not, the replica check finds out.
        """
        backend, can_read = self._backend, reads_without_sync(self._backend)
        pairs = [(param, self._stamps[id(param)]) for param in self._params]
        with torch_internals.without_subclasses():
            if self._local or can_read:
                changed = any(_is_unguarded(p.grad) or not s.holds_for(p) for p, s in pairs)
            else:
                changed = any(param.grad is not stamp.grad for param, stamp in pairs)
        edits = [2 if edited_early else int(changed)]  # by rank, once gathered
        if backend.capabilities.eager:  # else all ranks run the same code
            with uncounted(backend):
                gathered = backend.all_gather(backend.full((), edits[0]), name="gradient edits")
            edits = gathered.tolist() if can_read or edits[0] else edits
        if 2 in edits:
            self.reset()
            raise RuntimeError(_EARLY_EDIT)
        if any(edits) and not (can_read or all(edits)):
            raise DivergenceError(
                "Only some ranks replaced `.grad` after `backward()`, so the others have gone on "
                "with the old mean. Do so on every rank, or add to the loss instead."
            )
        return any(edits) and (self._local or not can_read or self._differ())

    def _differ(self) -> bool:
        watched.release(grads := self._grads())
        sums = [-1 if g is None else -2 if is_sparse(g) else checksum(g, True) for g in grads]
        return bool(differing(self._backend, sums, "gradient checksums"))


class Hook:
    """A parameter's one hook. It keeps its averager alive, so that no rank drops that early.

    Attributes:
        owner: the averager of its optimizer, or weakly an optimizer that has its own exchange.
        fallback: the averager of its prepared model, which is used where there is no owner.
        passes: how many backward passes have added to its gradient in the current window.
    """

    owner: GradientAverager | weakref.ref[torch.optim.Optimizer] | None = None
    fallback: Any = None
    passes = 0

    @torch_internals.hidden_from_dynamo
    def __call__(self, param: Tensor) -> None:
        self.passes += 1
        if isinstance(averager := self.owner or self.fallback, GradientAverager):
            averager.on_gradient(param, final=torch_internals.keep_last(param, self))


def _is_unguarded(grad: Tensor | None) -> TypeGuard[Tensor]:
    return grad is not None and not isinstance(grad, watched.Guarded)


def can_have_gradient(param: Tensor) -> bool:
    return param.is_floating_point() and param.is_leaf and not param.is_inference()


def hook_of(param: Tensor) -> Hook:
    """The parameter's hook, which is registered at the first call."""
    if (hook := existing_hook(param)) is None:
        hook, trained = Hook(), param.requires_grad
        with torch.inference_mode(False):  # a frozen parameter refuses new hooks, but keeps them
            param.requires_grad_().register_post_accumulate_grad_hook(hook)
        param.requires_grad_(trained)
    return hook


def existing_hook(param: Tensor) -> Hook | None:
    for hook in torch_internals.gradient_hooks(param):
        if type(hook) is Hook:
            return hook
    return None


def averager_of(param: Tensor) -> GradientAverager | None:
    """The averager of the optimizer or preconditioner that has `param`, if any."""
    hook = existing_hook(param)
    return hook.owner if hook and isinstance(hook.owner, GradientAverager) else None


def stop_averaging(params: Iterable[Tensor], exchanger: torch.optim.Optimizer | None) -> None:
    """Leave these parameters' gradients to an optimizer's own exchange, or else to their model."""
    for param in filter(can_have_gradient, params):
        if exchanger is not None or existing_hook(param):
            hook_of(param).owner = None if exchanger is None else weakref.ref(exchanger)


def share_buffers(params: Iterable[Tensor]) -> None:
    """Give rank 0's buffers to the prepared models that have these parameters."""
    for averager in dict.fromkeys(hook.fallback for hook in map(existing_hook, params) if hook):
        if averager:
            averager.share_buffers()
