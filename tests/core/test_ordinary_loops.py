"""The body of a loop is a step. tests/cerebras and tests/xla give the vendors the same loops."""

import pytest
from torch import nn
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack

import samestep as ss
from benchmarks.patterns import PATTERNS, kit
from benchmarks.patterns.judging import is_sound, outcome
from samestep.backends.registry import create_backend

UNSOUND = [name for name in PATTERNS if not is_sound(name)]
#: These are refused at a line of a helper, or of torch's.
ELSEWHERE = {
    *("dataclass_batches", "batches_with_file_names", "time_first_batches", "torch_optimizer"),
    *("undeclared_accumulation", "accumulation_at_another_period", "rate_set_by_hand"),
    *("item_in_the_model", "byte_images"),
}


@pytest.fixture(autouse=True)
def no_mode_is_left():
    yield
    assert _get_current_function_mode_stack() == []


@pytest.fixture
def strict():
    return create_backend("strict")


def assert_as_on_the_cpu(backend, name):
    expected, found = outcome(create_backend("cpu"), name), outcome(backend, name)
    assert expected.verdict == found.verdict == "passes", (expected, found)
    assert found.detail == pytest.approx(expected.detail, rel=1e-5, abs=2e-6)


@pytest.mark.parametrize("name", list(filter(is_sound, PATTERNS)))
def test_a_sound_loop_has_the_cpu_s_numbers(strict, name):
    assert_as_on_the_cpu(strict, name)


@pytest.mark.parametrize("name", UNSOUND)
def test_any_other_is_refused_by_its_line(strict, name):
    verdict, lines = outcome(strict, name)
    assert verdict == "refused", lines
    assert name in ELSEWHERE or any(line.endswith("# refused") for line in lines), lines


@pytest.mark.parametrize("name", [*UNSOUND, "gan", "accuracy_after_the_read"])
def test_xla_s_rules_refuse_only_what_cuts_its_graph(name):
    cuts = name in (
        "item_before_backward",
        "skips_a_bad_loss",
        "item_in_the_model",
        "boolean_index",
    )
    found = outcome(create_backend("strict", vendors=["xla"]), name)
    assert found.verdict == ("refused" if cuts else "passes"), found


def test_all_findings_are_gathered(strict):
    model, optimizer = kit.setup(strict)
    with strict.inspector.findings() as findings:
        for x, y in strict.batches(kit.loader()):
            model(x).max().item()
            kit.train(optimizer, model(x)[y >= 0].sum()).item()
    lines = {finding.code.partition("(")[0] for finding in findings}
    assert lines == {"model", "kit.train"}
    assert [finding.kind for finding in findings].count("host-read") == 1


def test_a_large_tensor_is_not_sent(strict):
    model, optimizer = kit.setup(strict)
    with pytest.raises(ss.PortabilityError, match="four million"):
        for x, y in strict.batches(kit.loader(4)):
            large = x.repeat(2**18, 1)
            kit.fit(model, optimizer, x, y).item()
            large.sum()


@pytest.mark.parametrize("name", ["cpu", "strict"])
def test_portable_dropout_is_that_of_a_marked_step(name):
    def losses(mark):
        (backend := create_backend(name)).seed(0, portable=True)
        model, optimizer = kit.setup(backend, kit.net(nn.Dropout(0.5)))
        step = mark(backend)(lambda x, y: kit.fit(model, optimizer, x, y))
        return [step(x, y).item() for x, y in backend.batches(kit.loader())]

    assert losses(lambda backend: lambda step: step) == losses(lambda backend: backend.step)


def test_the_body_goes_on_after_a_loop_inside_it():
    def losses(evaluates):
        (backend := create_backend("cpu")).seed(0, portable=True)
        (model, optimizer), found = kit.setup(backend, kit.net(nn.Dropout(0.5))), []
        for x, y in backend.batches(kit.loader()):
            if evaluates:
                backend.evaluate(lambda batch: model(batch[0]), kit.loader())
            found.append(kit.fit(model, optimizer, x, y).item())
        return found

    assert losses(True) == losses(False)


def test_break_and_exceptions_end_the_step(strict):
    (model, optimizer), batches = kit.setup(strict), strict.batches(kit.loader())
    for x, y in batches:
        kit.fit(model, optimizer, x, y)
        break
    assert _get_current_function_mode_stack() == []
    with pytest.raises(KeyError):
        for x, _ in batches:
            model(x)
            raise KeyError
    assert _get_current_function_mode_stack() == [] and batches.done == 2


@pytest.mark.parametrize(("taken", "is_lost"), [(0, False), (2, True), (3, False)])
def test_weights_are_missed_after_a_loop_that_was_cut_short(strict, tmp_path, taken, is_lost):
    model, optimizer = kit.setup(strict)
    with strict.inspector.findings() as findings:
        for number, (x, y) in enumerate(strict.batches(kit.loader(), steps=3), 1):  # cut
            if taken:
                kit.fit(model, optimizer, x, y)
            if number >= taken:
                break
        assert not findings  # a program may well end here
        ss.save(tmp_path / "run", model, optimizer)
    assert [finding.code.endswith("# cut") for finding in findings] == [True] * is_lost


def test_the_program_s_own_mode_sees_each_call_first(strict):
    class Redirect(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            args = [strict.device if isinstance(a, str) and a == "cuda" else a for a in args]
            return func(*args, **kwargs or {})

    model, optimizer = kit.setup(strict)
    with Redirect() as mode:
        for x, y in strict.batches(kit.loader()):
            assert _get_current_function_mode_stack()[-1] is mode
            kit.fit(model, optimizer, x.to("cuda"), y).item()


def test_a_checkpoint_in_the_body_holds_the_steps_so_far(strict, tmp_path):
    model, optimizer = kit.setup(strict)
    for number, (x, y) in enumerate(strict.batches(kit.loader())):
        kit.fit(model, optimizer, x, y)
        if number == 2:
            ss.save(tmp_path, model, optimizer)
    ss.load(tmp_path, model, optimizer)
    assert optimizer.state_store.updates == 3


def test_an_update_after_the_loop_cannot_end_a_window(strict):
    model, optimizer = kit.setup(strict, accumulation_steps=4)
    for x, _ in strict.batches(kit.loader(8)):
        model(x).sum().backward()
    with pytest.raises(ss.PortabilityError, match="outside a loop"):
        optimizer.step()
