"""Sorts an optimizer's parameters into sets, and notices when that is out of date."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import chain
from operator import is_

from torch import Tensor

from samestep.backends.base import local_backend
from samestep.distributed.buckets import into_buckets
from samestep.engine.config import StepConfig
from samestep.engine.fusion.audit import AuditedParamSet
from samestep.engine.fusion.eager import EagerParamSet
from samestep.engine.fusion.kernel import is_plain
from samestep.engine.fusion.kernels import has_kernels
from samestep.engine.fusion.param_set import FusedParamSet
from samestep.engine.fusion.tensor_table import identities
from samestep.engine.rules.hyperparameters import HostOptions, OptionUploader
from samestep.engine.rules.param_sets import ParamSet, PartlyFrozenSet, SetInputs
from samestep.engine.rules.rule import Rule, State
from samestep.engine.rules.schedules import ParamGroup
from samestep.engine.sharding.param_set import ShardedParamSet
from samestep.engine.sharding.shards import Shards
from samestep.state.lazy_fill import is_dormant
from samestep.state.slots import STEP, Slot, working_dtype
from samestep.state.store import States, StateStore
from samestep.utils.callers import warn
from samestep.utils.devices import is_recorded
from samestep.utils.torch_internals import is_flattened

# In entries. With less work, an eager step takes a few milliseconds, and compiling a second.
_WORTH_COMPILING = 1 << 20
_WORK_PER_TENSOR = 1 << 14
# An exchange gives a whole set's updates at once, so this bounds its extra memory.
_EXCHANGED_AT_ONCE = 1 << 21


class Plan:
    """The sets of an optimizer as it was when the plan was made."""

    def __init__(
        self,
        groups: Sequence[ParamGroup],
        states: States,
        store: StateStore,
        config: StepConfig,
        host_options: Sequence[HostOptions],
        rule_for: Callable[[Tensor, ParamGroup], Rule],
        makes_dense_updates: Callable[[ParamGroup], bool],
        shards: Shards | None,
    ) -> None:
        self._config, self._layouts = config, [options.layout for options in host_options]
        work = sum(param.numel() + _WORK_PER_TENSOR for param in store.slots)
        tiny = config.fused is None and work < _WORTH_COMPILING
        self.fused = False if tiny or not config.backend.capabilities.eager else config.fused
        self._shards = shards
        self._is_cut = {p.ndim for p in store.slots if is_flattened(p)} == {1}  # not by NO_SHARD
        # A rule sees only what is declared, whatever a wrapper keeps beside that.
        declared = {p: {name: states[p][name] for name in it} for p, it in store.slots.items()}
        apart = _kept_apart(groups, declared) if config.backend.capabilities.eager else declared
        self._uploaders: dict[Hashable, tuple[int, OptionUploader]] = {}
        self._entries: list[tuple[ParamSet, Rule, Hashable]] = []
        for index, group in enumerate(groups):
            params = [param for param in group["params"] if param in store and param.numel()]
            kinds = {
                p: (rule_for(p, group), p in apart, p.dtype, p.device, *store.slots[p].values())
                for p in params
            }
            limit = _EXCHANGED_AT_ONCE if makes_dense_updates(group) else sys.maxsize
            for members in into_buckets(params, Tensor.numel, kinds.__getitem__, limit):
                first, held = members[0], [declared[param] for param in members]
                rule = kinds[first][0]
                param_set = self._set(members, held, store.slots[first], rule, first in apart)
                self._entries.append((param_set, rule, self._uploader_key(index, first)))
        self._empty = [param for param in store.slots if not param.numel()]
        natively = any(it.fused is not False for it, _, _ in self._entries)
        self._roster = IdentityGuard(groups, states, store.slots, natively)

    def is_current(
        self, groups: Sequence[ParamGroup], states: States, host_options: Sequence[HostOptions]
    ) -> bool:
        """Whether the options, the parameters and the state are still those that were planned."""
        return (
            [options.layout for options in host_options] == self._layouts
            and self._roster.is_current(groups, states)
            and all(param_set.is_current() for param_set, _, _ in self._entries)
            and not any(map(Tensor.numel, self._empty))
        )

    def inputs(self, host_options: Sequence[HostOptions]) -> list[SetInputs]:
        """This step's work, with the gradients as they are now."""
        options = {
            key: uploader.upload(host_options[index])
            for key, (index, uploader) in self._uploaders.items()
        }
        return [
            SetInputs(it, rule, options[key], it.gradients(), it.states)
            for it, rule, key in self._entries
        ]

    def _set(
        self,
        params: list[Tensor],
        states: Sequence[State],
        slots: Mapping[str, Slot],
        rule: Rule,
        apart: bool,
    ) -> ParamSet:
        sparse = _sparse_names(slots)
        if any(is_dormant(tensor) for state in states for tensor in state.values()):
            awake = partial(self._set, slots=slots, rule=rule, apart=apart)
            return PartlyFrozenSet(params, states, sparse, awake)
        if self._shards is None:
            local = self._local_set(params, states, slots, apart)
            local.is_cut = self._is_cut
            return local
        return ShardedParamSet(
            params,
            states,
            sparse,
            shards=self._shards,
            rule=rule,
            alike=all(slot.shape is None for slot in slots.values() if slot != STEP),
            overlapping=apart and _is_plain(params[0]) and self._config.backend.capabilities.eager,
            make=lambda parts: self._local_set(parts, states, slots, apart),
        )

    def _local_set(
        self, params: list[Tensor], states: Sequence[State], slots: Mapping[str, Slot], apart: bool
    ) -> ParamSet:
        sparse, required = _sparse_names(slots), self.fused is True
        if not apart and self.fused is not False and has_kernels(params[0].device, required):
            return FusedParamSet(params, states, sparse, slots, required)
        if not apart:
            return EagerParamSet(params, states, sparse)
        if required:
            kind = type(params[0]).__name__
            cause = "Parameters that share memory" if _is_plain(params[0]) else f"{kind} parameters"
            warn(f"{cause} run unfused.")
        return (AuditedParamSet if self._is_cut else ParamSet)(params, states, sparse)

    def _uploader_key(self, index: int, param: Tensor) -> Hashable:
        key = (index, param.device, working_dtype(param.dtype))
        if key not in self._uploaders:
            config = self._config  # without a backend, parameters may be on several devices
            backend = config.backend if config.communicates else local_backend(param.device)
            self._uploaders[key] = index, OptionUploader(backend, key[2])
        return key


def _sparse_names(slots: Mapping[str, Slot]) -> frozenset[str]:
    return frozenset(name for name, slot in slots.items() if slot.sparse)


def _is_plain(param: Tensor) -> bool:
    return is_plain(param) and not is_recorded(param)


def _kept_apart(groups: Sequence[ParamGroup], states: Mapping[Tensor, State]) -> set[Tensor]:
    """The parameters that cannot be copied or moved: subclasses, and those that share memory."""
    params = [param for group in groups for param in group["params"] if param in states]
    apart = {param for param in params if not _is_plain(param)}
    spans = [
        (tensor.data_ptr(), tensor.data_ptr() + _extent(tensor), param)
        for param in params
        if param not in apart and not param.is_meta
        for tensor in (param, *states[param].values())
        if tensor.numel() and not is_dormant(tensor)
    ]
    reach, reacher = 0, None
    for start, end, param in sorted(spans, key=lambda span: span[0]):
        if start < reach and reacher is not None:
            apart |= {param, reacher}
        if end > reach:
            reach, reacher = end, param
    return apart


def _extent(tensor: Tensor) -> int:
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    wanted = (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.element_size()
    # A storage that has been shrunk overlaps nothing, so that a kernel sees it and refuses.
    return min(wanted, tensor.untyped_storage().nbytes())


_END = object()  # so that no list of objects is the start of a longer one


class IdentityGuard:
    """Those objects as they are now. It keeps them alive, so none can lend another its address.

    Args:
        declared: the names of each parameter's slots. Whatever else its state holds is ignored.
        natively: kernels are available, and with them a quicker look.
    """

    def __init__(
        self,
        groups: Sequence[ParamGroup],
        states: States,
        declared: Mapping[Tensor, Collection[str]],
        natively: bool,
    ) -> None:
        self._holders = [states[param] for param, names in declared.items() for _ in names]
        self._names = list(chain.from_iterable(declared.values()))
        self._known = list(self._objects(groups, states))
        self._dicts = [states, *(states[param] for param in declared)] if natively else None
        self._seen: int | None = None

    def is_current(self, groups: Sequence[ParamGroup], states: States) -> bool:
        """Whether all are still in their places, and none has joined."""
        now = None
        if self._dicts and self._dicts[0] is states and isinstance(states, dict):
            now = identities(_members(groups), self._dicts)
            if now == self._seen:
                return True
        current = all(map(is_, self._objects(groups, states), self._known))
        self._seen = now if current else None
        return current

    def _objects(self, groups: Sequence[ParamGroup], states: States) -> Iterator[object]:
        slots = map(dict.get, self._holders, self._names)
        return chain(states, states.values(), slots, _members(groups), [_END])


def _members(groups: Sequence[ParamGroup]) -> list[object]:
    members: list[object] = []
    for group in groups:
        members.append(group)
        members += group["params"]
    return members
