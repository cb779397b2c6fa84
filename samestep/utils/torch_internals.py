"""Wrappers for torch's private APIs: autograd, GradScaler, FSDP, dynamo and tensor subclasses."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T", bound=Tensor)


def hidden_from_dynamo(function: F) -> F:
    """`torch.compiler.disable`, without importing the compiler before the first call."""
    return cast(F, torch._disable_dynamo(function))


def is_being_compiled() -> bool:
    """Whether torch.compile is tracing the caller, and not yet running it."""
    return torch._guards.CompileContext.try_get() is not None


def version_of(tensor: Tensor) -> int:
    """A count that rises with each in-place operation."""
    return 0 if tensor.is_inference() else tensor._version


def memory_id(tensor: Tensor) -> int:
    """What a tensor shares with its views, on any device."""
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage()._cdata if tensor.layout is torch.strided else id(tensor)


def functionalized() -> AbstractContextManager[object]:
    """Inside a dispatch mode, has a lazy device wrap new tensors as it does outside."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Functionalize, False)


def implementation_of(tensor: Tensor) -> int:
    """The address of the tensor's `TensorImpl`."""
    return tensor._cdata


def gradient_hooks(param: Tensor) -> Iterable[Any]:
    """The hooks from `register_post_accumulate_grad_hook`."""
    return (param._post_accumulate_grad_hooks or {}).values()


def keep_last(param: Tensor, hook: object) -> bool:
    """Whether `hook` is the last of `gradient_hooks`. If not, it will be in the next pass."""
    hooks: Any = param._post_accumulate_grad_hooks
    if next(reversed(hooks.values())) is hook:
        return True
    key = next(key for key, other in hooks.items() if other is hook)
    hooks[key] = hooks.pop(key)
    return False


def has_accumulator_hook(param: Tensor) -> bool:
    """Whether Python code has hooked the node of autograd that adds to `param.grad`."""
    if not param.requires_grad:
        return False
    with torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(param).node
    with node.register_hook(lambda *_: None) as handle:
        return len(cast(Any, handle.hooks_dict_ref())) > 1


def restore_gradient_hooks(params: Iterable[Tensor]) -> None:
    """Register hooks again after a cast that swaps tensors, which leaves them listed but dead."""
    if torch.__future__.get_swap_module_params_on_conversion():
        for param in params:
            if hooks := param._post_accumulate_grad_hooks:
                param._post_accumulate_grad_hooks = hooks


def current_backward() -> int:
    """An id of the running `backward()`. Activation checkpointing may nest one in another."""
    return torch._C._current_graph_task_id()


def next_node_number() -> int:
    """Autograd numbers the nodes that a thread makes."""
    return torch.autograd._get_sequence_nr()


def leaves_since(tensor: Tensor, first_node: int) -> list[Tensor]:
    """The leaves that `tensor`'s gradient reaches by nodes from that number on."""
    pending: list[Any] = [tensor.grad_fn]
    seen, leaves = set(), []
    while pending:
        if (node := pending.pop()) is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        elif node._sequence_nr() >= first_node:
            pending += [following for following, _ in node.next_functions]
    return leaves


def in_backward() -> bool:
    return current_backward() != -1


class AfterBackward:
    """Calls back as the outermost running `backward()` returns.

    Only autograd holds it, so if that backward fails, it is freed uncalled.
    """

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._handles: list[Any] = []
        self._queue()

    def _queue(self, *_: object) -> None:
        while self._handles:
            self._handles.pop().remove()
        torch.autograd.Variable._execution_engine.queue_callback(self._on_end)

    def _on_end(self) -> None:
        # If a node of another backward began this one, queue again from a node that follows it.
        outer = torch._C._current_autograd_node()
        following = [node for node, _ in outer.next_functions if node] if outer else []
        self._handles = [node.register_prehook(self._queue) for node in following]
        if not following:
            self._callback()


def scaler_state(optimizer: object) -> tuple[Tensor | None, Tensor | None]:
    """The overflow flag and the loss scale, which `GradScaler.step` sets for its call."""
    return vars(optimizer).get("found_inf"), vars(optimizer).get("grad_scale")


def tell_scaler(found_inf: Tensor, proceed: Tensor) -> None:
    """Give the calling scaler the verdict of all ranks, so that their scales stay equal."""
    if isinstance(found_inf, Tensor):
        found_inf.copy_(~proceed)
    # A GradScaler hands over only a copy of that flag, so look for it among the callers.
    frame = inspect.currentframe()
    while frame is not None:
        caller = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
        if isinstance(caller, torch.amp.GradScaler):
            record = caller._per_optimizer_states[id(frame.f_locals["optimizer"])]
            record["found_inf_per_device"] = {proceed.device: (~proceed).float()}
            return
        frame = frame.f_back


def has_unscaled(scaler: torch.amp.GradScaler) -> bool:
    """Whether `scaler` has unscaled the gradients of an optimizer that has yet to step."""
    return any(own["stage"].name == "UNSCALED" for own in scaler._per_optimizer_states.values())


def is_flattened(param: Tensor) -> bool:
    """Whether FSDP1 keeps `param` in a flat parameter."""
    return hasattr(param, "_is_flat_param") or hasattr(param, "_fsdp_flattened")


def may_be_sharded(flattened: Tensor) -> bool:
    """Whether a flat parameter may be sharded. NO_SHARD keeps the shapes, or the whole vector."""
    whole = getattr(flattened, "_unpadded_unsharded_size", None)
    return flattened.ndim == 1 and flattened.shape != whole


def loads_state_as_it_is(optimizer: torch.optim.Optimizer) -> bool:
    """Whether only torch's own code sees the values that `load_state_dict` is given."""
    hooked = (
        optimizer._optimizer_load_state_dict_pre_hooks
        or optimizer._optimizer_load_state_dict_post_hooks
    )
    methods = (optimizer.load_state_dict, optimizer.__setstate__)
    return not hooked and all(method.__module__.startswith("torch.optim.") for method in methods)


def in_process_group() -> bool:
    """Whether torch.distributed connects this process to others."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def is_under_fsdp(module: torch.nn.Module) -> bool:
    """Whether FSDP1 or FSDP2 shards its parameters, which look ordinary during a pass."""
    return "_is_fsdp_managed_module" in vars(module)


@functools.cache
def decomposition_of(op: Any) -> Callable[..., Any] | None:
    """The kernel of an operator that is only ever made of others, such as `linear`."""
    keys, name = torch._C.DispatchKey, op.name()
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, name)
    if torch._C._dispatch_has_kernel(name) and has(keys.CompositeImplicitAutograd):
        return (
            None if has(keys.CPU) else functools.partial(op._op_dk, keys.CompositeImplicitAutograd)
        )
    return None


def without_subclasses() -> AbstractContextManager[object]:
    return cast(Any, torch._C.DisableTorchFunctionSubclass())


def wrapper_tensor(cls: type[T], shape: Sequence[int], like: Tensor) -> T:
    """A tensor without memory, whose every operation goes to `cls.__torch_dispatch__`."""
    make: Any = Tensor._make_wrapper_subclass
    return cast(T, make(cls, tuple(shape), dtype=like.dtype, device=like.device))


def functionalization(enabled: bool) -> AbstractContextManager[object]:
    """Turns on or off the pass by which XLA's tensors have views and in-place operations."""
    guard: Any = torch._C._SetExcludeDispatchKeyGuard
    return cast(Any, guard(torch._C.DispatchKey.Functionalize, not enabled))
