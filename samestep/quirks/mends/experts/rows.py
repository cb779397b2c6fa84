"""Stands in for the rows that a mask selects, whose number only the device knows."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from samestep.quirks.mends.detours import unseen
from samestep.utils.trees import map_tensors, tensors_in


class Selection:
    """The true places of a mask.

    Args:
        on_read: is called before the host first learns how many there are.
        iterate: gives the elements of a `for` loop over these places, or None to read them.
    """

    def __init__(
        self,
        mask: Tensor,
        on_read: Callable[[], None],
        iterate: Callable[[PaddedRows], Iterator[Tensor] | None],
    ) -> None:
        self.mask, self.ndim, self.iterate = mask, mask.ndim, iterate
        self.is_read, self._on_read = False, on_read

    def read(self) -> None:
        """From here on its rows are ordinary tensors."""
        if not self.is_read:
            self.is_read = True
            self._on_read()

    def coordinates(self) -> list[Tensor]:
        """What `torch.where(mask)` gives, padded. Each varies along its own dimension alone."""
        return [
            torch.arange(size, device=self.mask.device).view(
                [size if other == dim else 1 for other in range(self.ndim)]
            )
            for dim, size in enumerate(self.mask.shape)
        ]

    def filled(self, padded: Tensor, value: float) -> Tensor:
        """`padded`, with `value` in the rows that no true place uses. Their gradient is dropped."""
        used = self.mask
        for dim in range(self.ndim):
            if padded.shape[dim] < used.shape[dim]:
                used = used.any(dim, keepdim=True)
        unused = (~used).view(*used.shape, *[1] * (padded.ndim - self.ndim))
        return padded.masked_fill(unused.expand(padded.shape), value)

    def spread(self, padded: Tensor) -> Tensor:
        """`padded`, with a row of its own for each place."""
        return padded.expand(*self.mask.shape, *padded.shape[self.ndim :])


class PaddedRows(Tensor):
    """What Python holds in place of the selected rows. Any unforeseen use gets the true ones.

    Attributes:
        padded: has the mask's dimensions in place of the rows'. One of size 1 there means that
            the rows are equal along it, so a token passes an expert once, whatever top-k is.
        leading: the dimensions of size 1 before the rows', as `x[None, rows]` has.
        is_aliased: it is a view or has one, so a write to `padded` would miss the other.
    """

    selection: Selection
    padded: Tensor
    leading: int
    is_aliased: bool
    is_places: bool  # it came straight from `nonzero`
    _as_view: Callable[[], Tensor] | None = None
    _true: Tensor | None = None

    def __new__(cls, selection: Selection, padded: Tensor, leading: int = 0) -> PaddedRows:
        with unseen():
            rows = Tensor._make_wrapper_subclass(cls, (0,), device=torch.device("cpu"))  # noqa: SLF001
        rows.selection, rows.padded, rows.leading = selection, padded, leading
        rows.is_aliased = rows.is_places = False
        return rows

    def __init__(self, *args: object) -> None:
        pass

    @property
    def row_shape(self) -> tuple[int, ...]:
        return tuple(self.padded.shape[self.selection.ndim :])

    @property
    def rank(self) -> int:
        """The `ndim` of the true rows."""
        return self.leading + 1 + len(self.row_shape)

    def view_of(self, base: PaddedRows, make: Callable[[], Tensor]) -> None:
        """Its true rows must come from `make`, to share memory with those of `base`."""
        self._as_view = make
        self.is_aliased = base.is_aliased = True

    def true(self) -> Tensor:
        """The rows that torch would have given, at the price of a host read."""
        self.selection.read()
        if self._true is None:
            with torch.enable_grad():
                if self._as_view is not None:
                    self._true = self._as_view()
                else:
                    everywhere = self.selection.spread(self.padded)
                    rows = torch.ops.aten.index(everywhere, [self.selection.mask])  # unmended
                    self._true = rows[(None,) * self.leading] if self.leading else rows
        return self._true

    def __iter__(self) -> Iterator[Tensor]:
        return self.selection.iterate(self) or iter(self.true())

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = with_true_rows((args, kwargs or {}))
        return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(
            f"Compiled code gave {func} the rows that a router chose, which are padded here. "
            "Call its Python original instead."
        )


def with_true_rows(value: Any) -> Any:
    """Nested containers, with ordinary tensors in place of any `PaddedRows`."""
    if not any(isinstance(tensor, PaddedRows) for tensor in tensors_in(value)):
        return value
    return map_tensors(
        lambda tensor: tensor.true() if isinstance(tensor, PaddedRows) else tensor, value
    )


def _custom_function_arguments(original: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return original(with_true_rows(args))


#: No mode sees `Function.apply`, but its arguments pass through here.
DETOURS = {"torch._functorch.utils:unwrap_dead_wrappers": _custom_function_arguments}
