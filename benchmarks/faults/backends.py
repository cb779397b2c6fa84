"""Outside backends on the CPU, each with one fault, planted in the ways that a vendor might."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from samestep.backends.torch_native import CPUBackend
from samestep.utils.torch_internals import in_backward
from samestep.utils.trees import map_tensors

aten = torch.ops.aten
_SOFTMAX = aten._softmax  # noqa: SLF001
Wrong = Callable[..., Any]  # takes the right function, and then the call's arguments


class Fault(NamedTuple):
    """What a comparison should say. `line` is the comment on a line of `jobs`."""

    backend: type
    operation: str | None
    line: str | None
    phase: str = "forward"
    cause: str = "operation"
    step: int = 1
    job: str = "planted"
    ranks: int = 1


class _Stepping(CPUBackend):
    """Wraps each step, or a whole script, in a mode."""

    mode: Callable[[], Any]
    steps = 0

    def step(self, function: Any) -> Any:
        def counted(*args: Any, **kwargs: Any) -> Any:
            _Stepping.steps += 1
            with self.mending():
                return function(*args, **kwargs)

        return super().step(counted)

    def mending(self) -> Any:
        return type(self).mode()


def in_kernels(op: Any, wrong: Wrong) -> type:
    class Mode(TorchDispatchMode):
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            is_hit = func.overloadpacket in (op if isinstance(op, tuple) else (op,))
            return wrong(func, *args, **kwargs or {}) if is_hit else func(*args, **kwargs or {})

    return type("Planted", (_Stepping,), {"mode": Mode})


def in_functions(name: str, wrong: Wrong) -> type:
    class Mode(TorchFunctionMode):
        def __torch_function__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            is_hit = getattr(func, "__name__", "") == name
            return wrong(func, *args, **kwargs or {}) if is_hit else func(*args, **kwargs or {})

    return type("Planted", (_Stepping,), {"mode": Mode})


def overriding(**methods: Any) -> type:
    return type("Planted", (CPUBackend,), methods)


def for_the_process(change: Callable[[], object]) -> type:
    def start(self: Any, **options: Any) -> None:
        CPUBackend.__init__(self, **options)
        self.change = change()

    return overriding(__init__=start)


def scaled(factor: float, since: int = 0) -> Wrong:
    def wrong(op: Any, *args: Any, **kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        return result * factor if _Stepping.steps >= since else result

    return wrong


def narrowed(dtype: torch.dtype) -> Wrong:
    def narrow(tensor: Tensor) -> Tensor:
        return tensor.to(dtype).float() if tensor.dtype is torch.float32 else tensor

    return lambda op, *args, **kwargs: op(*map_tensors(narrow, args), **kwargs)


def stale(op: Any, *args: Any, cache: dict[Any, Any] = {}, **kwargs: Any) -> Any:  # noqa: B006
    """The first result for these shapes."""
    shapes = str(map_tensors(lambda tensor: tensor.shape, args))
    return cache.setdefault(shapes, op(*args, **kwargs)).clone()


def _stale_weight(op: Any, x: Tensor, weight: Tensor, *args: Any, cache: Any = {}) -> Any:  # noqa: B006
    return op(x, cache.setdefault(weight.shape, weight.clone()), *args)


def _biased_statistics(op: Any, x: Tensor, *args: Any) -> Any:
    result = op(x, *args)
    args[3].sub_(args[5] * x.var((0, 2, 3)) / x[:, 0].numel())
    return result


def _one_gradient(index: int, change: Callable[[Tensor], Tensor]) -> Wrong:
    def wrong(op: Any, *args: Any) -> Any:
        return tuple(change(g) if n == index else g for n, g in enumerate(op(*args)))

    return wrong


def _in_backward(wrong: Wrong) -> Wrong:
    return lambda op, *args, **kw: wrong(op, *args, **kw) if in_backward() else op(*args, **kw)


def _bad_kernel() -> object:
    library = torch.library.Library("aten", "IMPL")
    library.impl("sigmoid", lambda x: (x / 6 + 0.5).clamp(0, 1), "CPU")
    return library


def _patch_gelu() -> None:
    right = F.gelu
    vars(F)["gelu"] = lambda x: right(x, approximate="tanh")


def _hooked(self: Any, model: Any) -> None:
    model.mixer.norm.register_forward_hook(lambda module, args, output: output * 1.01)


def _rounded_weights(self: Any, model: Any) -> None:
    model.conv.weight.data = model.conv.weight.data.half().float()


def _shifted_batches(self: Any, make_loader: Any, steps: Any = None, **options: Any) -> Any:
    return CPUBackend.batches(self, make_loader()[::-1], steps, **options)


def _twice(self: Any, optimizer: Any, update: Any) -> None:
    update()
    update()


def _decayed(self: Any, optimizer: Any, update: Any) -> None:
    update()
    optimizer.param_groups[0]["params"][-2].detach().numpy()[:] *= 0.999


def _with_transport(wrong: Wrong) -> type:
    def start(self: Any, **options: Any) -> None:
        CPUBackend.__init__(self, **options)
        if transport := self._transport:
            right = transport.sum
            transport.sum = lambda tensor, name: wrong(right, self.rank, tensor, name)

    return overriding(__init__=start)


def _in_half(right: Any, rank: int, tensor: Tensor, name: str) -> Any:
    return right(tensor.half().to(tensor.dtype) if tensor.is_floating_point() else tensor, name)


def _without_rank_1(right: Any, rank: int, tensor: Tensor, name: str) -> Any:
    return right(tensor * (rank == 0) * 2 if tensor.is_floating_point() else tensor, name)


class _Fusing(_Stepping):
    """Fuses a softmax with the product before it, wrongly, unless the host has read that."""

    pending = False

    def to_host(self, tensor: Tensor) -> Tensor:
        _Fusing.pending = False
        return super().to_host(tensor)

    class mode(TorchDispatchMode):  # type: ignore[no-redef]
        def __torch_dispatch__(
            self, func: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            is_fused = _Fusing.pending and func.overloadpacket is _SOFTMAX
            _Fusing.pending |= func.overloadpacket is aten.bmm
            return func(args[0] * 1.1, *args[1:]) if is_fused else func(*args, **kwargs or {})


FAULTS = {
    # Wrong formulas
    "tanh_for_gelu": Fault(
        in_kernels(aten.gelu, lambda op, x, **_: op(x, approximate="tanh")), "gelu", "gelu"
    ),
    "biased_variance": Fault(
        in_functions("var", lambda f, x, d: f(x, d, correction=0)), "var", "var"
    ),
    "another_epsilon": Fault(
        in_kernels(aten.native_layer_norm, lambda op, *a: op(*a[:-1], 1e-3)),
        "layer_norm",
        "layer_norm",
    ),
    "unscaled_attention": Fault(
        in_functions("scaled_dot_product_attention", lambda f, *a, **k: f(*a, **k, scale=1.0)),
        "attention",
        "attention",
    ),
    "aligned_corners": Fault(
        in_kernels(aten.upsample_bilinear2d, lambda op, x, size, *_: op(x, size, True)),
        "upsample_bilinear2d",
        "interpolate",
    ),
    "biased_statistics": Fault(
        in_kernels(aten.native_batch_norm, _biased_statistics), "batch_norm", "batch_norm"
    ),
    "replaced_kernel": Fault(for_the_process(_bad_kernel), "sigmoid", "head"),
    "late_drift": Fault(in_kernels(aten.tanh, scaled(1.001, since=3)), "tanh", "tanh", step=3),
    "nan": Fault(in_kernels(aten.silu, scaled(torch.nan)), "silu", "pool"),
    # Lowered precision
    "bfloat16_products": Fault(in_kernels(aten.addmm, narrowed(torch.bfloat16)), "addmm", "linear"),
    "half_convolution": Fault(in_kernels(aten.convolution, narrowed(torch.half)), "conv", "conv"),
    "half_softmax": Fault(in_kernels(_SOFTMAX, narrowed(torch.half)), "softmax", "softmax"),
    "half_gradient": Fault(in_kernels(aten.mm, narrowed(torch.half)), "mm", "head", "backward"),
    # Wrong gradients
    "tanh_gradient": Fault(
        in_kernels(aten.tanh_backward, scaled(1.01)), "tanh_backward", "tanh", "backward"
    ),
    "flipped_filter": Fault(
        in_kernels(aten.convolution_backward, _one_gradient(1, lambda g: g.flip(-1))),
        "convolution_backward",
        "conv",
        "backward",
    ),
    "no_bias_gradient": Fault(
        in_kernels(aten.native_layer_norm_backward, _one_gradient(2, torch.zeros_like)),
        "layer_norm_backward",
        "layer_norm",
        "backward",
    ),
    "mean_of_repeats": Fault(
        in_kernels(aten.embedding_dense_backward, lambda op, *a: op(*a[:-1], True)),
        "embedding",
        "embedding",
        "backward",
    ),
    "embedding_gradient": Fault(
        in_kernels(aten.embedding_dense_backward, scaled(1.01)),
        "embedding",
        "embedding",
        "backward",
    ),
    "detached": Fault(
        in_functions("var", lambda f, x, d: f(x.detach(), d) + 0 * x.sum(d)),
        "var",
        "var",
        "backward",
    ),
    "loss_gradient": Fault(
        in_kernels(aten.nll_loss_backward, scaled(4)), "nll_loss", "loss", "backward"
    ),
    "wrong_accumulation": Fault(
        in_kernels((aten.add, aten.add_), _in_backward(scaled(1.01))), "add", None, "backward"
    ),
    # Off by one
    "exclusive_sum": Fault(
        in_kernels(aten.cumsum, lambda op, x, d: op(x, d) - x), "cumsum", "cumsum"
    ),
    "short_roll": Fault(
        in_kernels(aten.roll, lambda op, x, n, d: op(x, [n[0] - 1], d)), "roll", "roll"
    ),
    "last_word": Fault(
        in_kernels(aten.embedding, lambda op, w, i, *a: op(w, i.clamp(max=len(w) - 2), *a)),
        "embedding",
        "embedding",
    ),
    "one_too_many": Fault(
        in_kernels(aten.mean, lambda op, x, d, *a: x.sum(d, *a) / (x.shape[d[0]] + 1)),
        "mean",
        "head",
    ),
    "one_column_short": Fault(
        in_kernels(aten.cumsum, lambda op, x, d: op(x, d)[..., 1:]), "cumsum", "cumsum"
    ),
    # Wrong layouts
    "ignored_strides": Fault(
        in_functions("contiguous", lambda f, x: x.mT.reshape(x.shape)), "contiguous", "contiguous"
    ),
    "transposed_filter": Fault(
        in_kernels(aten.convolution, lambda op, x, w, *a: op(x, w.mT, *a)), "conv", "conv"
    ),
    "transposed_pool": Fault(
        in_functions("max_pool2d", lambda f, *a, **k: f(*a, **k).mT), "pool", "pool"
    ),
    # Stale caches
    "stale_result": Fault(in_kernels(aten.embedding, stale), "embedding", "embedding", step=2),
    "stale_weight": Fault(in_kernels(aten.convolution, _stale_weight), "conv", "conv", step=2),
    # Wrong updates
    "double_update": Fault(overriding(run_update=_twice), "AdamW.step", "update", "update"),
    "decayed_weight": Fault(overriding(run_update=_decayed), "AdamW.step", "update", "update"),
    "wrong_average": Fault(
        in_kernels(aten.lerp_, lambda op, x, y, share: op(x, y, share * 1.1)),
        "lerp",
        None,
        "update",
        job="unfused",
    ),
    # Wrong collectives
    "half_sum": Fault(_with_transport(_in_half), "all_reduce", None, cause="collective", ranks=2),
    "lost_rank": Fault(
        _with_transport(_without_rank_1), "all_reduce", None, cause="collective", ranks=2
    ),
    # Elsewhere
    "unscaled_dropout": Fault(
        in_functions("dropout", scaled(0.8)), "dropout", "dropout", cause="random numbers"
    ),
    "wrong_fusion": Fault(_Fusing, "softmax", "softmax", cause="fusion"),
    "one_mask_for_all": Fault(
        in_kernels(aten.bernoulli_, lambda op, x, keep: x.copy_(op(x, keep)[:1].clone())),
        "dropout",
        "dropout",
        cause="random numbers",
    ),
    "patched_function": Fault(for_the_process(_patch_gelu), None, "gelu", cause="program"),
    "hooked_module": Fault(overriding(move_model=_hooked), None, "layer_norm", cause="program"),
    "rounded_weights": Fault(
        overriding(move_model=_rounded_weights), None, None, cause="initial weights"
    ),
    "other_batches": Fault(overriding(batches=_shifted_batches), None, None, cause="data"),
}


def _wide(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op(*map_tensors(Tensor.double, args), **kwargs).to(args[0].dtype)


def _own_masks(op: Any, x: Tensor, keep: float, **_: Any) -> Tensor:
    return x.copy_(torch.rand(x.shape, generator=_GENERATOR) < keep)


_GENERATOR = torch.Generator().manual_seed(1)
#: These are right, and still no copies of `cpu`.
SOUND = {
    "wide_products": in_kernels((aten.mm, aten.addmm, aten.bmm), _wide),
    "own_masks": in_kernels(aten.bernoulli_, _own_masks),
}
for _name, _class in ({name: fault.backend for name, fault in FAULTS.items()} | SOUND).items():
    _class.__name__, _class.__module__, globals()[_name] = _name, __name__, _class


def __getattr__(name: str) -> type:
    """`bare_xla` has none of the rewrites. It is made on demand, since it imports torch_xla."""
    if name != "bare_xla":
        raise AttributeError(name)
    from samestep.backends.xla import backend

    vars(backend)["rewrites"] = lambda vendor: []
    return backend.XLABackend
