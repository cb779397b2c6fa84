"""Lazily allocated state, for frozen parameters: one repeated value until the first write."""

from __future__ import annotations

import copy
import math
import mmap
import weakref
from collections.abc import Callable, MutableMapping
from operator import itemgetter
from typing import Any

import torch
from torch import Tensor, nn

from samestep.state.slots import Slot, is_dtensor
from samestep.utils.devices import is_recorded
from samestep.utils.ops import named_arguments, op_info
from samestep.utils.torch_internals import functionalization
from samestep.utils.trees import map_tensors, tensors_in

_aten = torch.ops.aten
_LOCAL = "_local_tensor"  # the attribute in which a DTensor has this rank's shard
_WORTH_MAPPING = 1 << 17  # bytes
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def _on_real_memory(name: str) -> Callable[..., Any]:
    """A method that bypasses torch's dispatcher, and exposes memory that may be written to."""
    return lambda self, *args, **kwargs: getattr(self.materialize(), name)(*args, **kwargs)


class LazyFill(Tensor):
    """Stands in for a tensor whose elements all equal `entry`, or for a view of such a tensor.

    A read gets a temporary copy. The first write allocates the real tensor, to which this and all
    its views refer from then on. Pickles name this class and its arguments.

    Where a device records its operations, `entry` stays on the host and tensors are uploaded, so
    that no value becomes part of a graph.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]  # noqa: SLF001

    entry: Tensor
    root: LazyFill | None  # of a view
    memory: Any  # of a root, once it is materialized
    find: Callable[[], Tensor] | None  # of a view: takes the same view of the root's memory

    def __new__(
        cls, entry: Tensor, shape: Any, strides: Any, offset: int = 0, device: Any = None
    ) -> LazyFill:
        with torch.inference_mode(entry.is_inference()):
            self: Any = Tensor._make_wrapper_subclass(  # noqa: SLF001
                cls, shape, strides, offset, dtype=entry.dtype, device=device or entry.device
            )
        self.entry, self.root, self.memory, self.find = entry, None, None, None
        return self

    @property
    def lazy(self) -> bool:
        return (self if self.root is None else self.root).memory is None

    def read(self) -> Tensor:
        """An ordinary tensor with its values, which is a copy while it is lazy."""
        return self._temporary_copy(self.entry).to(self.device) if self.lazy else self.materialize()

    def _temporary_copy(self, fill: Tensor) -> Tensor:
        if not fill.is_cpu or self.nbytes < _WORTH_MAPPING:
            return self._filled(fill)
        # malloc would keep what many such copies took. Fresh pages go back, and zeros take none.
        extent = 1 + sum((n - 1) * step for n, step in zip(self.shape, self.stride(), strict=True))
        pages = mmap.mmap(-1, extent * self.element_size(), access=mmap.ACCESS_COPY)
        flat = torch.frombuffer(pages, dtype=self.dtype)
        return (flat.fill_(fill) if _bits(fill) else flat).as_strided(self.shape, self.stride())

    def materialize(self) -> Tensor:
        """The real tensor, which is allocated on the first call."""
        with torch.inference_mode(self.is_inference()):
            if self.find is None and self.memory is None:
                self.memory = self._filled(self.entry).to(self.device)
            real = self.memory if self.find is None else self.find()
            if not is_recorded(self):  # C++ extensions go straight to the memory
                Tensor.data.__set__(self, real)  # type: ignore[attr-defined]
        return real

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # torch turns functionalization off for this call, but XLA's views and writes need it.
        with functionalization(True):
            return cls._run(func, args, kwargs or {})

    @staticmethod
    def _run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        first = args[0] if args else None
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result  # only its decomposition says whether `to` or `reshape` gives a view
        if isinstance(first, LazyFill) and first.lazy:
            if func.is_view and func is not _aten.view.dtype:
                return first._view(lambda tensor: func(tensor, *args[1:], **kwargs))  # noqa: SLF001
            if func is _aten.copy_.default and first._already_holds(args[1]):  # noqa: SLF001
                return first
        written = _written(func, args, kwargs)
        for tensor in written:
            tensor.materialize()
        args, kwargs = map_tensors(readable, (args, kwargs))
        result = func(*args, **kwargs)
        for tensor in written:
            tensor.materialize()  # it may have another shape now
        return result

    def _filled(self, fill: Tensor) -> Tensor:
        return fill.new_empty_strided(self.shape, self.stride()).fill_(fill)

    def _view(self, take: Callable[[Tensor], Any]) -> Any:
        meta = torch.empty(0, dtype=self.dtype, device="meta")
        taken = take(meta.as_strided(self.shape, self.stride(), self.storage_offset()))

        def view(part: Tensor, pick: Callable[[Any], Tensor]) -> LazyFill:
            offset = int(part.storage_offset())
            made = LazyFill(self.entry, part.shape, part.stride(), offset, self.device)
            made.root = self if self.root is None else self.root
            made.find = lambda: pick(take(self.materialize()))
            return made

        if isinstance(taken, Tensor):
            return view(taken, lambda tensor: tensor)
        return [view(part, itemgetter(index)) for index, part in enumerate(taken)]

    def _already_holds(self, value: Any) -> bool:
        if not isinstance(value, Tensor) or value.shape not in ((), self.shape):
            return False
        fill = value.entry if is_unmaterialized(value) else _only_value(value)  # type: ignore[attr-defined]
        return fill is not None and torch.equal(_bits(fill.to(self.entry)), _bits(self.entry))

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        real = value.materialize() if isinstance(value, LazyFill) else value
        if self.root is None:
            self.materialize().data = real
        else:
            self.root.materialize()
            self.find = real.detach
        self.materialize()

    # Code that is about to hand a tensor to a kernel of its own asks whether it is contiguous.
    is_contiguous = _on_real_memory("is_contiguous")
    data_ptr = _on_real_memory("data_ptr")
    numpy = _on_real_memory("numpy")
    apply_ = _on_real_memory("apply_")
    share_memory_ = _on_real_memory("share_memory_")
    __dlpack__ = _on_real_memory("__dlpack__")

    def untyped_storage(self) -> torch.UntypedStorage:
        return (self.entry if self.lazy else self.materialize()).untyped_storage()

    def tolist(self) -> Any:
        return self.read().tolist()

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(self.read())

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        if self.lazy and self.root is None:
            return LazyFill(self.entry.clone(), self.shape, self.stride(), 0, self.device)
        return copy.deepcopy(self.read(), memo)

    def __reduce_ex__(self, protocol: Any) -> Any:
        # `torch.save` uses protocol 2, and its files must open with `weights_only`. It keeps all
        # its tensors until the end, for which a device may have no room.
        if self.lazy and self.root is None and protocol > 2:
            return LazyFill, (self.entry, tuple(self.shape), self.stride(), 0, self.device)
        tensor = self._temporary_copy(self.entry.cpu()) if self.lazy else self.materialize()
        return tensor.__reduce_ex__(protocol)


def first_value(slot: Slot, param: Tensor) -> LazyFill | None:
    """A `LazyFill` for a new tensor of `slot`, if it starts as a number and is large enough."""
    shape, dtype = param.shape if slot.shape is None else slot.shape, slot.dtype_beside(param)
    if isinstance(slot.initial, Tensor | str) or math.prod(shape) < 2 or dtype.is_complex:
        return None
    if type(param) not in (Tensor, nn.Parameter) or param.is_meta:
        return None
    meta = torch.empty(shape, device="meta")
    if slot.shape is None:  # it has the parameter's layout
        dims = sorted(range(param.ndim), key=param.stride, reverse=True)
        meta = torch.empty_permuted(shape, dims, device="meta")
    device = "cpu" if is_recorded(param) else param.device
    fill = torch.full((), slot.initial, dtype=dtype, device=device)
    return LazyFill(fill, shape, meta.stride(), 0, param.device)


def is_lazy_fill(value: object) -> bool:
    """Whether `value` is a `LazyFill`, materialized or not, or a DTensor whose local tensor is."""
    return isinstance(_local(value), LazyFill)


def is_unmaterialized(value: object) -> bool:
    """Whether `value` is a `LazyFill` that has no memory behind it."""
    return isinstance(value, LazyFill) and value.lazy


def readable(tensor: Tensor) -> Tensor:
    """`tensor`, or an ordinary one with a `LazyFill`'s values. This materializes nothing."""
    return tensor.read() if isinstance(tensor, LazyFill) else tensor


def materialize(state: MutableMapping[str, Any], name: str) -> None:
    """Put the real tensor in the place of any `LazyFill` at `state[name]`."""
    if is_lazy_fill(state[name]):
        _replace(state, name, _local(state[name]).materialize())


def make_lazy(state: MutableMapping[str, Any], name: str) -> None:
    """Free `state[name]`, if its elements are all equal and nothing else refers to it."""
    if is_unmaterialized(_local(state[name])):
        return
    materialize(state, name)
    tensor = _local(state[name])
    if tensor.numel() < 2 or tensor.requires_grad or vars(tensor) or is_recorded(tensor):
        return
    if (fill := _only_value(tensor)) is None or _has_views(tensor):
        return
    _replace(state, name, LazyFill(fill, tensor.shape, tensor.stride()))
    old = weakref.ref(tensor)
    del tensor
    if (kept := old()) is not None:  # whoever has it expects it to be the state
        _replace(state, name, kept)


def _local(value: Any) -> Any:
    return getattr(value, _LOCAL, value)


def _replace(state: MutableMapping[str, Any], name: str, tensor: Tensor) -> None:
    if is_dtensor(state[name]):
        setattr(state[name], _LOCAL, tensor)
    else:
        state[name] = tensor


def _has_views(tensor: Tensor) -> bool:
    storage = tensor.untyped_storage()  # which is one user, and the tensor another
    return torch._C._storage_Use_Count(storage._cdata) > 2  # noqa: SLF001


def _only_value(tensor: Tensor) -> Tensor | None:
    """The value of every element, if all have the same bits."""
    plain = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_meta
    if not plain or not tensor.numel() or tensor.element_size() not in _BITS:
        return None
    least, most = _bits(tensor.cpu() if is_recorded(tensor) else tensor).aminmax()
    return least.view(tensor.dtype) if least == most else None


def _bits(tensor: Tensor) -> Tensor:
    return tensor.detach().view(_BITS[tensor.element_size()])


def _written(func: Any, args: Any, kwargs: dict[str, Any]) -> list[LazyFill]:
    """The `LazyFill` arguments that an operation changes, or gives a view of."""
    aliased = [args, kwargs]
    if func.namespace != "c10d":  # collectives do not declare what they write
        given, declared = named_arguments(func, args, kwargs), op_info(func).arguments
        aliased = [given.get(name) for name, arg in declared.items() if arg.alias_info is not None]
    return [tensor for tensor in tensors_in(aliased) if isinstance(tensor, LazyFill)]
