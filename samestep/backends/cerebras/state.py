"""Shows the vendor every tensor from before the step that the step uses, so that it carries them.

By itself it carries one model and the optimizers. Any other tensor would be an input that nothing
feeds: a second model's weights, or class weights that were moved to the device.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

import cerebras.pytorch as cstorch
import torch
from cerebras.pytorch.lib import cerebras_pytorch_lib
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from samestep.utils.modes import unseen
from samestep.utils.trees import tensors_in

_keys, _serials = WeakIdKeyDictionary(), itertools.count()  # a tensor keeps its name between runs
_aliases: dict[str, Tensor] = {}  # the vendor holds its state weakly, and a step may drop a tensor
#: What the library carries for a loop, such as sums of gradients.
library_owned = WeakIdKeyDictionary()


def vendor_backend() -> Any:
    return cstorch.backend()._impl  # noqa: SLF001


def announce(model: nn.Module) -> None:
    """Make `model` the vendor's one model for this run, unless it has one."""
    vendor = vendor_backend()
    if vendor._active_model_id is None and model in vendor._compiled_models:  # noqa: SLF001
        vendor.register_active_model(model, vendor._compiled_models[model])  # noqa: SLF001


def carry(tensor: Tensor, name: str = "tensor") -> Tensor:
    """Add `tensor` to the state of the run that is being traced."""
    vendor, key = vendor_backend(), _keys.setdefault(tensor, f"{next(_serials)}.{name}")
    vendor.detached_stateful[key] = tensor
    _aliases[key] = cerebras_pytorch_lib.get_parameter_data(tensor)
    names = vendor._generate_state_names  # noqa: SLF001
    vendor.set_tensor_name({"detached_stateful": {key: tensor}}, names, is_param=True)
    return tensor


def replace_dropped() -> None:
    """The step is about to end, and the vendor must find all that it has been shown."""
    for key, alias in _aliases.items():
        vendor_backend().detached_stateful.setdefault(key, alias)


def forget_carried() -> None:
    _aliases.clear()
    vendor_backend().detached_stateful.clear()


class StateFinder(TorchFunctionMode):
    """Carries the older tensors that calls take. `inputs` are the vendor's already."""

    def __init__(self, inputs: object) -> None:
        super().__init__()
        vendor = vendor_backend()
        self._known = WeakIdKeyDictionary(dict.fromkeys(tensors_in([inputs, vendor.state_dict()])))
        self._owners = {
            id(tensor): (model, name)
            for model in vendor._compiled_models  # noqa: SLF001
            for name, tensor in (*model.named_parameters(), *model.named_buffers())
        }
        # The tracer numbers its tensors as it makes them.
        self._first_new = cerebras_pytorch_lib.get_unique_id(torch.zeros(1, device="lazy"))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") != "__get__" or func.__self__.__name__ in ("T", "mT"):
            self.meet(tensors_in((args, kwargs)))
        return func(*args, **kwargs or {})

    def before_forward(self, model: nn.Module, module: nn.Module) -> None:
        """No mode sees what a scripted module uses."""
        announce(model)
        if isinstance(module, torch.jit.ScriptModule):
            self.meet([*module.parameters(), *module.buffers()])

    def meet(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            if tensor not in self._known:
                self._known[tensor] = None
                with unseen():
                    self._meet(tensor)

    def _meet(self, tensor: Tensor) -> None:
        model, name = self._owners.get(id(tensor), (None, "tensor"))
        if model is not None:
            announce(model)
            if model is vendor_backend().model:
                return
        is_plain = not torch._C._functorch.is_functorch_wrapped_tensor(tensor)  # noqa: SLF001
        if is_plain and tensor.device.type == "lazy" and self._is_unnamed_data(tensor):
            carry(tensor, name)

    def _is_unnamed_data(self, tensor: Tensor) -> bool:
        lib = cerebras_pytorch_lib
        return bool(lib.has_backend_data(tensor) and lib.get_unique_id(tensor) < self._first_new)
