"""Gives new parameters rank 0's values, and checks that an optimizer's replicas never diverge."""

from __future__ import annotations

import dataclasses
import zlib
from collections.abc import Collection, Iterable, Sequence

from torch import Tensor

from samestep._errors import DivergenceError, abbreviate
from samestep.distributed import replicas
from samestep.distributed.fingerprints import checksum, differing, uncounted
from samestep.engine.config import StepConfig
from samestep.engine.rules.schedules import ParamGroup, param_names
from samestep.utils.callers import warn

STEPS_BETWEEN_CHECKS = 100
_OPTION_CAUSES = (
    "An option diverges when something sets it from a rank's own numbers, as ReduceLROnPlateau "
    "does from a local loss. Give it `backend.all_reduce(loss, 'mean')`."
)
_WEIGHT_CAUSES = (
    "The likely causes are an option that differed for a while; a weight that was edited, loaded "
    "or put into a group by hand on some ranks, or from each rank's own seed; and `.grad` changed "
    "by a rank's own values after `backward()`. Do such things alike on every rank, or call "
    "`backend.prepare(model)` after them to copy rank 0's weights."
)


class ReplicaCheck:
    """One optimizer's comparisons with its replicas. Each is a collective."""

    def __init__(self, config: StepConfig, opt_out: str = "`check_replicas=False`") -> None:
        self._config, self._backend, self._opt_out = config, config.backend, opt_out
        self._has_values = self._backend.capabilities.numbers
        self._has_values &= self._backend.device.type != "meta"
        self._known: set[int] = set()
        self._steps = self._next = 0
        self._warned = False

    def admit(
        self, owner: str, groups: Sequence[ParamGroup], first: int, options: Collection[str]
    ) -> None:
        """Require that all ranks add the same `groups`, and give those rank 0's weights."""
        config, params = self._config, _labelled(groups, first)
        keywords = {field.name for field in dataclasses.fields(config)} - {"backend", "fused"}
        facts = {"the class": owner} | {key: str(getattr(config, key)) for key in sorted(keywords)}
        facts |= self._options(groups, first, options)
        facts |= {label: replicas.describe(param) for label, param in params}
        replicas.require_same(self._backend, "optimizer", facts)
        self._known.update(id(param) for _, param in params)
        if self._has_values and (unequal := self._compare(params, {})):
            with self._backend.graph():
                tensors = [params[index][1] for index in unequal]
                replicas.copy_from_rank0(self._backend, tensors, "new weights")

    def check_if_new(self, params: Iterable[Tensor]) -> None:
        """Have this step checked, if any of `params` joined the groups without `admit`."""
        known, self._known = self._known, set(map(id, params))
        if self._known - known:
            self._next = self._steps

    def count_step(self) -> bool:
        """Whether this step is to be checked."""
        self._steps += 1
        return self._config.check_replicas and self._has_values and self._steps > self._next

    def require_equal(self, groups: Sequence[ParamGroup], options: Collection[str]) -> None:
        """Raise a `DivergenceError` on every rank, if weights or options differ on any."""
        params, facts = _labelled(groups, 0), self._options(groups, 0, options)
        unequal = self._compare(params, facts)
        self._set_frozen_aside(params, unequal)
        if not unequal:
            self._next = self._steps - 1 + STEPS_BETWEEN_CHECKS
            return
        findings, causes = [], _WEIGHT_CAUSES
        if unequal.pop(len(params), None):
            with uncounted(self._backend):
                findings.append(replicas.difference(self._backend, "options", facts))
            causes = _OPTION_CAUSES
        if unequal:
            labels = abbreviate((params[index][0] for index in unequal), 3)
            findings.append(f"rank {min(unequal.values())} differs from rank 0 in {labels}")
        raise DivergenceError(
            f"The replicas have diverged by the optimizer's step {self._steps}: "
            f"{'; '.join(filter(None, findings))}. {causes} If they are meant to differ, pass "
            f"{self._opt_out}."
        )

    def _set_frozen_aside(self, params: list[tuple[str, Tensor]], unequal: dict[int, int]) -> None:
        """Only warn of frozen parameters: models keep per-rank batch statistics in them."""
        frozen = [
            label
            for index, (label, param) in enumerate(params)
            if not param.requires_grad and param.grad is None and unequal.pop(index, 0)
        ]
        if frozen and not self._warned:
            self._warned = True
            warn(
                f"The ranks differ in the frozen {abbreviate(frozen, 3)}. Unless that is meant, "
                "call `backend.prepare(model)` to copy rank 0's values. If it is, use a buffer."
            )

    def _compare(self, params: list[tuple[str, Tensor]], facts: dict[str, str]) -> dict[int, int]:
        sums = [checksum(param, self._backend.capabilities.eager) for _, param in params]
        return differing(self._backend, [*sums, zlib.crc32(ascii(facts).encode())], "replica check")

    def _options(
        self, groups: Sequence[ParamGroup], first: int, names: Collection[str]
    ) -> dict[str, str]:
        def text(value: object) -> str:
            if isinstance(value, list | tuple):
                return f"({', '.join(map(text, value))})"
            if isinstance(value, Tensor):
                return str(self._backend.to_host(value).tolist()) if self._has_values else ""
            return str(value)

        return {
            f"{name} of group {index}": text(group.get(name))
            for index, group in enumerate(groups, first)
            for name in names
        }


def _labelled(groups: Sequence[ParamGroup], first: int) -> list[tuple[str, Tensor]]:
    labelled = []
    for index, group in enumerate(groups, first):
        names = param_names(group) or range(len(group["params"]))
        labelled += [
            (f"parameter {name} of group {index}", param)
            for name, param in zip(names, group["params"], strict=True)
        ]
    return labelled
