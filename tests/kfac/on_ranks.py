"""Jobs for several ranks, and the checks on them that all backends share."""

import warnings

import torch

import samestep as ss
from tests.kfac.reference import backward, mixed_net, one_worker, weights
from tests.support import assert_identical

OPTIONS = {"damping": 0.01, "factor_decay": 0.5, "inv_update_freq": 2}


def seeds_of(step, rank, passes=1):
    return [100 * step + 10 * rank + number for number in range(passes)]


def job(backend, steps, options, *, sgd_kind="ours", passes=1, saved=None, scales=None):
    """Train `mixed_net`. `scales` maps (step, rank) to what those inputs are multiplied by."""
    model = backend.prepare(mixed_net())
    window = options.get("accumulation_steps", 1)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        kfac = ss.KFAC(model, backend=backend, **OPTIONS | options)
        if sgd_kind != "ours":
            make = torch.optim.SGD if sgd_kind == "torch's" else ss.SGD
            sgd = make(model.parameters(), lr=0.1, momentum=0.9)
        else:
            common = {"backend": backend, "accumulation_steps": window, "skip_nonfinite": True}
            sgd = ss.SGD(model.parameters(), lr=0.1, momentum=0.9, **common)
        if saved is not None:
            kfac.load_state_dict(saved)
        sent = []
        for step in steps:
            before = backend.bytes_sent
            with backend.graph():
                for seed in seeds_of(step, backend.rank, passes):
                    backward(model, seed, (scales or {}).get((step, backend.rank), 1.0))
                if passes > 1:
                    for param in model.parameters():
                        param.grad /= passes
                kfac.step()
                sgd.step()
                sgd.zero_grad()
            sent.append(backend.bytes_sent - before)
        state, report = kfac.state_dict(), kfac.report()
    said = [str(warning.message) for warning in said if "K-FAC" in str(warning.message)]
    return {"weights": weights(model), "state": state, "report": report, "said": said, "sent": sent}


def run(pool, *args, **kwargs):
    """Every rank's results, once their weights and state have been found identical."""
    results = pool.run(_call, args, kwargs, limit=600)
    for result in results[1:]:
        assert_identical(result["weights"], results[0]["weights"])
        assert_identical(result["state"], results[0]["state"])
    return results


def _call(backend, args, kwargs):
    return job(backend, *args, **kwargs)


def assert_matches_one_worker(pool, options, passes=1, **how):
    results = run(pool, range(3), options, passes=passes, **how)
    ranks = range(pool.ranks)
    windows = [[s for rank in ranks for s in seeds_of(step, rank, passes)] for step in range(3)]
    eigen = options.get("use_eigen_decomp", True)
    expected, _ = one_worker(windows, use_eigen_decomp=eigen, **OPTIONS)
    torch.testing.assert_close(results[0]["weights"], expected, rtol=0, atol=1e-4)
    assert max((expected[n] - w).abs().max() for n, w in weights(mixed_net()).items()) > 0.01
    return results
