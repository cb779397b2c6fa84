"""Backends on the CPU with a planted fault in an operator, or with a vendor's rewrites."""

import contextlib
import os
import sys
import time

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import samestep as ss
from samestep.backends import Inspector
from samestep.compat_tests.operations.judging import judge
from samestep.compat_tests.operations.samples import operators
from samestep.quirks.rewrites import kernels
from samestep.quirks.rewrites.table import rewrites
from samestep.utils.ops import op_info
from tests.rewrite_cases import CASES, check_case

aten = torch.ops.aten


class Reads(Inspector):
    count = 0

    def graph_counts(self):
        return {"compilations": time.monotonic_ns(), "fallbacks": self.count}


class Faults(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result, op = func(*args, **kwargs or {}), func.overloadpacket
        if op is aten.erf:
            return result * 1.001
        if op is aten.tanh_backward:
            return -result
        if op is aten.sqrt and result.dtype is torch.bfloat16:
            return result * 1.5
        if op is aten.neg_:
            return result.zero_()
        if op is aten.argmax:
            return result.int()
        if op is aten.floor:
            raise RuntimeError("[no] floor")
        if op is aten.ceil:
            os._exit(3)
        if op is aten.trunc:
            time.sleep(600)
        Reads.count += op in (aten.round, aten.nonzero)
        return result


class Faulty(ss.Backend):
    inspector = Reads()

    def graph(self, *, run=True):
        return Faults()


class BelowAutograd(TorchDispatchMode):
    functions = None

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return self.functions.get(func, func)(*args, **kwargs or {})


class Rewritten(ss.Backend):
    """Its steps alone go through the rewrites, so that the reference stays plain torch."""

    is_on = False

    @contextlib.contextmanager
    def graph(self, *, run=True):
        Rewritten.is_on = True
        try:
            with BelowAutograd():
                yield
        finally:
            Rewritten.is_on = False


def check_rewrites(vendor):
    """Every one of them takes some call, and gives torch's results and gradients."""
    of_the_device = ("complex128", "host-operands")  # a refusal, and moves
    chosen = [rewrite for rewrite in rewrites(vendor) if rewrite.name not in of_the_device]
    backend, idle = Rewritten(), {rewrite[:2] for rewrite in chosen}

    def watched(rewrite):
        def function(*args, **kwargs):
            if (result := rewrite.function(*args, **kwargs)) is not NotImplemented:
                idle.discard(rewrite[:2])
            return result

        return rewrite._replace(function=function)

    kernels.register(map(watched, chosen), "AutogradCPU", lambda args: Rewritten.is_on)
    BelowAutograd.functions = {
        rewrite.op: watched(rewrite).function for rewrite in chosen if rewrite.is_below_autograd
    }
    results = [judge(backend, name, seed=1) for name in operators()]
    faults = [result for result in results if result.verdict not in ("right", "untried")]
    assert not faults, faults
    for name in CASES:
        check_case(backend, name)
    # One function makes each form that writes from the plain one.
    plain = {op_info(rewrite.op).name for rewrite in chosen if rewrite[:2] not in idle}
    idle = {
        (name, op) for name, op in idle if not (op_info(op).written and op_info(op).name in plain)
    }
    assert not idle, idle


if __name__ == "__main__":
    check_rewrites(sys.argv[1])
