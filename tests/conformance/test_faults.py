"""The suite's own test: each deliberate fault is caught by the check that is meant for it.

One pair of ranks serves them all, and builds whichever backend a case asks for.
"""

import importlib
import inspect
import re

import pytest

from samestep.backends.findings import PortabilityError
from samestep.backends.processes.pool import RankPool, RankTraceback
from samestep.backends.strict import StrictBackend
from samestep.backends.torch_native import CPUBackend
from samestep.compat_tests.runner import plugin
from samestep.compat_tests.runner.ranks import Ranks
from samestep.compat_tests.trials import Trial
from tests.conformance import broken_backends as b
from tests.conformance import broken_optimizers as o
from tests.conformance.registering import registered

SUITE = "samestep.compat_tests.suite"

# The fault, the check with its argument, and what the check must say.
BACKENDS = [
    (b.SumsForAMean, "collectives::mean float32", "not close"),
    (b.OverflowsHalfPrecision, "collectives::mean float16", "inf"),
    (b.DropsARank, "collectives::sum float32", "wrong result"),
    (b.SumsInFloat32, "collectives::sum int64", "wrong result"),
    (b.GathersOwnFirst, "collectives::all_gather bool", "Rank 1 got a wrong result"),
    (b.IgnoresStrides, "collectives::all_gather float32", "wrong result: transposed"),
    (b.IgnoresTheSource, "collectives::broadcast bfloat16", "wrong result"),
    (b.OverwritesItsInput, "collectives::broadcast float32", "wrong result: input"),
    (b.ScattersOneShare, "collectives::reduce_scatter int32", "Rank 1 got a wrong result"),
    (b.GathersOwnFirst, "collectives::subgroups", "all_gather in 1 parts"),
    (b.IgnoresSubgroups, "collectives::subgroups", "all_gather in 2 parts"),
    (b.SpreadsNaN, "collectives::nan_travels_only_where_it_should", "result: broadcast"),
    (b.MaxDropsNaN, "collectives::nan_travels_only_where_it_should", "result: max"),
    (b.ReusesABuffer, "collectives::async_results_can_be_awaited_in_any_order", "result: first"),
    (b.NeverWaits, "collectives::barrier", "left the barrier"),
    (b.RoundsScalars, "tensors::scalars", "not equal"),
    (b.IgnoresDtypes, "tensors::factories bfloat16", "dtype"),
    (b.AllocatesZeros, "tensors::state_starts_as_declared", "Wrong first value: scale"),
    (b.AssignsInHalfPrecision, "tensors::preinitialize_keeps_assigned_state", "not equal"),
    (b.UntiesWeights, "tensors::prepare_keeps_tied_weights", "untied"),
    (b.KeepsEachRanksModel, "tensors::prepare_gives_every_rank_the_first_ranks_values", "rank 0's"),
    (b.NeverShards, "runner::batches_reach_the_host_through_a_step", "Rank 0 saw"),
    (b.SumsGradients, "gradients::after_backward", "should be the mean"),
    (b.DropsARank, "reference::weights float32", "After step 1"),
    (b.RoundsByRank, "replicas::weights", "rank 1 differs from rank 0"),
    (b.AssignsInHalfPrecision, "reload::round_trip", "differs after a reload"),
    (b.CompilesEveryStep, "graphs::stable", "'compilations': 3"),
]
OPTIMIZERS = [
    (o.WrongFirstStep, "reference::weights float32", "After step 1"),
    (o.FreezesTheRate, "reference::weights float32", "After step 2"),
    (o.IgnoresAnOption, "reference::weights float32", "'nesterov': True"),
    (o.HalfPrecisionState, "reference::weights bfloat16", "in torch.bfloat16"),
    (o.AlwaysFloat32, "reference::weights float64", "in torch.float64"),
    (o.HostRandomness, "reference::weights float32", "After step 1"),
    (o.NeverClips, "guards::weights", "After step 1"),
    (o.NeverSkips, "guards::weights", "After step 3"),
    (o.NeverCommunicates, "replicas::weights", "rank 1 differs from rank 0"),
    (o.ModifiesGradients, "gradients::unmodified", "modified a gradient"),
    (o.LazyState, "state::steps_add_none", "trail"),
    (o.ReplacesState, "state::steps_replace_none", "buffer"),
    (o.DecaysWhenBuilt, "state::built_as_declared", "constructor changed a weight"),
    (o.HidesSparseState, "state::built_as_declared", "would sparsify"),
    (o.PythonCounter, "reload::round_trip", "differs after a reload"),
    (o.LoadsNothing, "reload::round_trip", "differs after a reload"),
    (o.PythonCounter, "graphs::stable", "broken_optimizers.py"),
    (o.ReadsTheHost, "graphs::stable", "broken_optimizers.py"),
    (o.ClampsTheRate, "errors::invalid_arguments", "'lr': -0.1} was accepted"),
    (o.DropsSparseGradients, "errors::a_sparse_gradient_on_one_rank", "DID NOT RAISE"),
]
FINDINGS = (AssertionError, PortabilityError)


def on_backend(_, backend_class, optimizer, function, args):
    with registered(optimizer):
        try:
            return function(backend_class(), *args)
        except FINDINGS as finding:  # returned, since the pool would otherwise start anew
            return finding


class Swapping:
    """A pool whose ranks hand another backend to each function."""

    def __init__(self, pool, backend_class, optimizer):
        self.pool, self.ranks, self.choice = pool, pool.ranks, (backend_class, optimizer)

    def run(self, function, *args, limit):
        results = self.pool.run(on_backend, *self.choice, function, args, limit=limit)
        for result in results:
            if isinstance(result, FINDINGS):
                raise result from RankTraceback()
        return results


@pytest.fixture(scope="module")
def pool():
    with RankPool("cpu", 2) as pool:
        yield pool


def run_check(pool, backend_class, optimizer, check, folder):
    module, name, dtype = re.fullmatch(r"(\w+)::(\w+) ?(\w*)", check).groups()
    test = getattr(importlib.import_module(f"{SUITE}.test_{module}"), f"test_{name}")
    ranks = Ranks(Swapping(pool, backend_class, optimizer), limit=120)
    with registered(optimizer) as name:
        offered = {
            "ranks": ranks,
            "optimizer": name,
            "trial": Trial(name, ranks.count, ranks.facts.capabilities["float64"]),
            "dtype": dtype,
            "guarded": False,
            "sharded": False,
            "tmp_path": folder,
            "record_property": lambda key, value: None,
        }
        wanted = inspect.signature(test).parameters
        arguments = {key: value for key, value in offered.items() if key in wanted}
        if "backend" in wanted:
            ranks.run(plugin.call_on_rank, test, arguments)
        else:
            test(**arguments)


def cases(table):
    ids = [f"{fault.__name__}-{check.partition(':')[0]}" for fault, check, _ in table]
    return pytest.mark.parametrize(("fault", "check", "message"), table, ids=ids)


def sound_backend_for(check):
    return StrictBackend if check.startswith("graphs") else CPUBackend


@cases(BACKENDS)
def test_a_broken_backend_is_caught(pool, fault, check, message, tmp_path):
    with pytest.raises(AssertionError, match=re.escape(message)):
        run_check(pool, fault, o.Momentum, check, tmp_path)


@cases(OPTIMIZERS)
def test_a_broken_optimizer_is_caught(pool, fault, check, message, tmp_path):
    with pytest.raises(FINDINGS, match=re.escape(message)):
        run_check(pool, sound_backend_for(check), fault, check, tmp_path)


@pytest.mark.parametrize("check", sorted({check for _, check, _ in BACKENDS + OPTIMIZERS}))
def test_the_same_check_passes_without_the_fault(pool, check, tmp_path):
    run_check(pool, sound_backend_for(check), o.Momentum, check, tmp_path)
