"""The mends against plain torch, and that they end with the step."""

import re
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils import checkpoint

from samestep.backends.registry import create_backend
from samestep.quirks.findings import CEREBRAS, VENDORS, XLA, PortabilityError
from samestep.quirks.mends import Mender
from samestep.quirks.mends.table import MENDS
from samestep.quirks.rewrites.table import rewrites
from tests.mend_cases import CASES, run_cases
from tests.support import ROOT

OF_THE_DEVICE = {"autocast", "mixed-products"}
OF_CALLS = {mend.name for mend in MENDS}  # strict needs no rewrites, since it has torch's kernels


def test_every_mend_has_cases_and_is_in_the_manual_under_its_vendors():
    manual, documented = (ROOT / "docs/checking.md").read_text(), set()
    headings = {"XLA": (XLA,), "both vendors": (XLA, CEREBRAS), "Cerebras": (CEREBRAS,)}
    for heading, bullets in re.findall(r"^### For (.*)\n\n((?:.+\n)+)", manual, re.M):
        names = " ".join(re.findall(r"^- ([^:]+):", bullets, re.M))
        documented |= {(name, headings[heading]) for name in re.findall(r"[\w-]+", names)}
    listed = {(mend.name, vendor) for mend in MENDS for vendor in mend.vendors}
    listed |= {(rewrite.name, vendor) for vendor in VENDORS for rewrite in rewrites(vendor)}
    assert listed == {(name, vendor) for name, vendors in documented for vendor in vendors}
    assert OF_CALLS <= set(CASES) <= {name for name, _ in listed}


@pytest.mark.parametrize("name", CASES)
def test_it_passes_strict_with_the_results_of_plain_torch(name):
    used = run_cases(create_backend("strict"), [name])
    assert (name in used) == (name in OF_CALLS - OF_THE_DEVICE)


def test_strict_for_one_vendor_has_only_its_mends():
    assert run_cases(create_backend("strict", vendors=["xla"]), ["one-hot", "causal-hint"]) == {
        "causal-hint"
    }


def test_an_unrolled_layer_draws_the_same_portable_dropout():
    def output(backend):
        backend.seed(0, portable=True)
        model = backend.prepare(torch.nn.LSTM(2, 3, 2, batch_first=True, dropout=0.5))
        return backend.step(lambda x: model(x)[0])(torch.ones(5, 4, 2))

    torch.testing.assert_close(output(create_backend("strict")), output(create_backend("cpu")))


def what_is_diverted():
    owners = torch.compiler, torch.autocast, checkpoint.CheckpointFunction, torch.nn.modules.rnn._VF
    return [dict(vars(owner)) for owner in owners], torch._C._len_torch_function_stack()


def test_nothing_stays_changed_even_after_an_error():
    before = what_is_diverted()
    with pytest.raises(ZeroDivisionError), Mender(XLA, CEREBRAS).active():
        assert what_is_diverted() != before
        raise ZeroDivisionError
    assert what_is_diverted() == before


def test_threads_neither_see_nor_end_each_others_mends():
    answers = []

    def other():
        answers.append(torch.compiler.is_compiling())
        with Mender(XLA).active():
            answers.append(torch.compiler.is_compiling())

    with Mender(XLA).active():
        (thread := threading.Thread(target=other)).start()
        thread.join()
        answers.append(torch.compiler.is_compiling())
    assert [*answers, torch.compiler.is_compiling()] == [False, True, True, False]


def test_other_overloads_and_bad_arguments_are_left_to_torch():
    x, out = torch.ones(2, 3), torch.empty(0)
    with Mender(CEREBRAS).active():
        assert torch.cat([x, x[:0]], out=out) is out
        with pytest.raises(RuntimeError):
            F.pad(x, (3, 0), mode="reflect")
        with pytest.raises(RuntimeError):
            F.conv2d(torch.ones(1, 3, 2, 2), torch.ones(2, 1, 1, 1), groups=2)


@pytest.mark.parametrize(
    "call",
    [
        lambda x, n: x[:, n, n + 3],
        lambda x, n: x[:, n - 4, n],
        lambda x, n: F.one_hot(n + 1, 2),
        lambda x, n: F.one_hot(n - 1, 2),
        lambda x, n: x.amax((0, 4)),
        lambda x, n: x.unfold(0, 1, -1),
        lambda x, n: torch.cat([x, x[:0, :1]]),
        lambda x, n: F.prelu(x[:, :1], x[0, 0]),
        lambda x, n: F.instance_norm(x[..., :1]),
    ],
)
def test_a_mend_keeps_the_errors_of_plain_torch(call):
    x, indices = torch.zeros(2, 3, 4), torch.arange(2)
    with pytest.raises((IndexError, RuntimeError, ValueError)) as expected:
        call(x.clone(), indices)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        create_backend("strict").step(call)(x, indices)
    assert not x.any()


@pytest.mark.parametrize(
    "use", [lambda b: b, lambda b: (b + 1).float(), lambda b: b.add_(1).float(), lambda b: b[0] / 2]
)
def test_bytes_that_are_used_as_bytes_are_still_refused(use):
    with pytest.raises(PortabilityError, match=r"8-bit|uint8"):
        create_backend("strict").step(lambda x: use(x.byte()))(torch.ones(2))
