"""Gives every run the same random numbers, and tests the backend's own by their distribution."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from samestep.compat_tests.comparing.observer import Observer
from samestep.compat_tests.comparing.results import Culprit, Place
from samestep.loop.dropout.masks import DropoutMasks
from samestep.loop.dropout.mode import DROPOUTS, DropoutMode
from samestep.loop.dropout.rows import RowTracker, Trail
from samestep.utils.modes import inlined, unseen
from samestep.utils.trees import map_tensors, tensors_in

# Of their first tensor, these take only the shape.
_FILLS = """
    bernoulli_ cauchy_ exponential_ geometric_ kaiming_uniform_ log_normal_ normal_ rand_like
    randint_like randn_like random_ uniform_
""".split()  # noqa: SIM905
_DRAWS = """
    _sample_dirichlet _standard_gamma bernoulli binomial multinomial normal poisson rand randint
    randn randperm rrelu
""".split()  # noqa: SIM905
_SAMPLE, _MOST_REPEATS, _MOST_TESTS = 50_000, 64, 16
_CHANCE = 1e-9  # that a sound generator fails one test


class _HostMasks(DropoutMasks):
    """From torch's own generator, which gradient checkpointing rewinds."""

    were_drawn = False
    device = torch.device("cpu")

    def __init__(self) -> None:
        """It needs no state."""

    def draw(self, shape: Sequence[int], trail: Trail, probability: float) -> Tensor:
        with unseen():
            return (torch.rand(tuple(shape), dtype=torch.float32) < probability).to(self.device)


class _Draw(NamedTuple):
    call: partial[Any]  # with tensors on the host
    names_device: bool
    place: Place
    step: int


class SharedDraws(DropoutMode):
    """Draws on the host, where neither the backend's modes nor its generator have a say."""

    def __init__(self, observer: Observer) -> None:
        self._host_masks = _HostMasks()
        super().__init__(RowTracker(()), self._host_masks)
        self._observer, self.is_paused = observer, False
        self._seen: dict[object, _Draw] = {}

    @torch._disable_dynamo  # noqa: SLF001
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        first = next(tensors_in((args, kwargs)), None)
        with unseen():
            device = kwargs.get("device") or (None if first is None else first.device)
        if self.is_paused or name == "__get__" or str(device) == "meta":
            return func(*args, **kwargs)
        if name in _FILLS or name in _DRAWS:
            device = torch.device(device or torch.get_default_device())
            return self._drawn(func, args, kwargs, first, device)
        if name == "gumbel_softmax":
            with self:
                return inlined(func)(*args, **kwargs)
        self._host_masks.device = device or self._host_masks.device
        rate = kwargs.get("dropout_p", args[4] if len(args) > 4 else 0)
        drops = name.removesuffix("_") in DROPOUTS or (name.endswith("product_attention") and rate)
        if drops and first is not None and first.numel():
            with unseen():
                ones = map_tensors(lambda t: torch.ones(t.shape, dtype=t.dtype), (args, kwargs))
                self._note(partial(func, *ones[0], **ones[1]), first.device, names_device=False)
        return super().__torch_function__(func, types, args, kwargs)

    def _drawn(self, func: Any, args: Any, kwargs: Any, first: Any, device: torch.device) -> Any:
        def on_host(tensor: Tensor) -> Tensor:
            if tensor is first and func.__name__ in _FILLS and not tensor.is_cpu:
                return torch.empty(tensor.shape, dtype=tensor.dtype)
            return tensor.cpu()

        with unseen():
            names_device = kwargs.get("device") is not None or first is None
            args, kwargs = map_tensors(
                on_host, (args, kwargs | {"device": "cpu"} if names_device else kwargs)
            )
            if (generator := kwargs.get("generator")) is None or generator.device.type != "cpu":
                kwargs.pop("generator", None)
                copies = map_tensors(lambda tensor: tensor.detach().clone(), (args, kwargs))
                self._note(partial(func, *copies[0], **copies[1]), device, names_device)
            result = func(*args, **kwargs)
            if device.type == "cpu":
                return result
            if func.__name__.endswith("_"):
                with torch.no_grad():
                    return first.copy_(result)
            moved = result.to(device)
            return moved.detach().requires_grad_() if kwargs.get("requires_grad") else moved

    def _attention(self, *args: Any, **kwargs: Any) -> Any:
        """Keep the backend's own kernel in play, and add what the shared mask changes."""
        if (dropped := super()._attention(*args, **kwargs)) is NotImplemented:
            return dropped

        def at(rate: float) -> tuple[Any, Any]:
            if len(args) > 4:
                return (*args[:4], rate, *args[5:]), kwargs
            return args, kwargs | {"dropout_p": rate}

        (own, options), (kept, never) = at(0.0), at(1e-30)
        whole = torch.nn.functional.scaled_dot_product_attention(*own, **options)
        return dropped + (whole - super()._attention(*kept, **never))

    def _note(self, call: partial[Any], device: torch.device, names_device: bool) -> None:
        observer = self._observer
        if device.type != observer.backend.device.type:
            return
        observer.record.has_drawn = True
        key = call.func, repr(map_tensors(lambda tensor: tensor.dtype, (call.args, call.keywords)))
        if key not in self._seen and len(self._seen) < _MOST_TESTS:
            self._seen[key] = _Draw(call, names_device, observer.locator.here(), observer.step)

    def culprit(self, as_step: Callable[[Any], Any]) -> Culprit | None:
        """The first replaced call of which the backend's own has another distribution."""
        backend, self.is_paused = self._observer.backend, True
        for draw in self._seen.values():
            with unseen():
                theirs = list(_repeated(draw.call))
            device = {"device": backend.device} if draw.names_device else {}

            def on_device(call: partial[Any] = draw.call, device: Any = device) -> Any:
                args, kwargs = map_tensors(backend.tensor, (call.args, call.keywords | device))
                return call.func(*args, **kwargs)

            own = as_step(on_device)
            ours = [self._observer.read(own()) for _ in theirs]
            with unseen():
                error, allowed = _misfit(ours, theirs)
            if error > allowed:
                about = backend.name, draw.call.func.__name__, "forward", draw.step
                return Culprit("random numbers", *about, error, allowed, *draw.place)  # type: ignore[arg-type]
        return None


def _repeated(call: partial[Any]) -> Iterator[Tensor]:
    count = 0
    for repeat in range(_MOST_REPEATS):
        args, kwargs = map_tensors(torch.clone, (call.args, call.keywords))
        yield (drawn := call.func(*args, **kwargs).detach())
        if (count := count + drawn.numel()) >= _SAMPLE and repeat:
            return


def _alike(sample: list[Tensor], dim: int) -> float:
    """How often neighbours along a dimension are equal, as they are if rows share their draws."""
    if (pairs := sample[0].shape[dim] - 1) < 1:
        return 0.0
    same = (t.narrow(dim, 1, pairs) == t.narrow(dim, 0, pairs) for t in sample)
    return sum(float(equal.float().mean()) for equal in same) / len(sample)


def _misfit(ours: list[Tensor], theirs: list[Tensor]) -> tuple[float, float]:
    """Kolmogorov and Smirnov's distance between two samples, and how large chance may make it."""
    if any(a.shape != b.shape for a, b in zip(ours, theirs, strict=True)):
        return math.inf, 0.0
    is_frozen = all(ours[0].equal(later) for later in ours[1:])
    if is_frozen and sum(int((theirs[0] != later).sum()) for later in theirs[1:]) > 40:
        return 1.0, 0.0
    # A mask for whole channels has as few independent draws as it has runs of one value.
    flat = [torch.cat([t.reshape(-1)[:_SAMPLE] for t in sample]) for sample in (ours, theirs)]
    if not flat[1].numel() or flat[1].is_complex():
        return 0.0, 1.0
    count = min(len(flat[1]), 4 * int((flat[1].diff() != 0).sum()) + len(theirs))
    eps = torch.finfo(flat[1].dtype).eps if flat[1].is_floating_point() else 0.0
    a, b = (sample.double().nan_to_num(math.inf).sort().values for sample in flat)
    slack = min(64 * eps, 0.03)  # so that a value which is rounded otherwise keeps its place
    apart = max(_lead(a, b, slack), _lead(b, a, slack))
    alike = (abs(_alike(ours, dim) - _alike(theirs, dim)) / 2 for dim in range(theirs[0].ndim))
    return max([apart, *alike]), math.sqrt(math.log(2 / _CHANCE) / count)


def _lead(ours: Tensor, theirs: Tensor, slack: float) -> float:
    """How far the distribution function of one sorted sample rises above the other's."""
    below = torch.searchsorted(theirs, ours + slack * ours.abs(), right=True)
    return float((torch.arange(1, len(ours) + 1) - below).max()) / len(ours)
