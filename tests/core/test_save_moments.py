"""Saves that do not come between steps: from a thread, a signal handler or an interruption."""

import copy
import signal
import sys
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch
from torch import nn

import samestep as ss
from samestep.state import shards
from tests.support import assert_identical, state_of, take_steps

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
both = pytest.mark.parametrize("kind", [ss.AdamW, torch.optim.AdamW], ids=["ours", "torch's"])


def build(kind=ss.AdamW, width=3):
    torch.manual_seed(0)
    model = nn.Linear(width, width)
    return model, kind(model.parameters(), lr=0.1)


def loaded(path, kind=ss.AdamW, width=3):
    ss.load(path, *(run := build(kind, width)))
    return state_of(run[1])


@pytest.fixture
def on_sigterm():
    before = signal.getsignal(signal.SIGTERM)
    yield partial(signal.signal, signal.SIGTERM)
    signal.signal(signal.SIGTERM, before)


def in_the_update(optimizer, action):
    """Take a step, and call `action` once, at the first operation that changes a tensor."""

    class Trap(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            name = getattr(function, "__name__", "")
            if name.endswith("_") and not name.endswith("__") and pending:
                pending.pop()()
            return result

    pending = [action]
    with Trap():
        optimizer.step()
    assert not pending


def test_a_4_mb_model_saved_from_a_thread_while_steps_go_on_loads(tmp_path):
    model, optimizer = build(partial(ss.SGD, fused=False), 1024)
    take_steps(optimizer, [0])
    with ThreadPoolExecutor(1) as thread, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*may mix two steps")
        for _ in range(5):
            saved = thread.submit(ss.save, tmp_path, model, optimizer)
            while not saved.done():
                optimizer.step()
            saved.result()
            loaded(tmp_path, ss.SGD, 1024)


@both
def test_a_step_during_a_save_is_announced_then_and_at_each_load(tmp_path, monkeypatch, kind):
    model, optimizer = build(kind)
    take_steps(optimizer, [0])
    write, steps = shards.write_at, [1]

    def step_and_write(*arguments):
        take_steps(optimizer, [steps.pop()] if steps else [])
        write(*arguments)

    monkeypatch.setattr(shards, "write_at", step_and_write)
    with pytest.warns(UserWarning, match="may mix two steps") as caught:
        ss.save(tmp_path, model, optimizer)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="may mix two steps"):
        loaded(tmp_path, kind)

    copies, expected, steps = copy.deepcopy((model, optimizer)), state_of(optimizer), [2]
    ss.save(tmp_path, *copies)
    assert not steps
    assert_identical(loaded(tmp_path, kind), expected)


@both
def test_so_is_a_step_that_stands_still_for_the_whole_save(tmp_path, kind):
    model, optimizer = build(kind)
    take_steps(optimizer, [0])
    thread = threading.Thread(target=ss.save, args=(tmp_path, model, optimizer))
    with pytest.warns(UserWarning, match="may mix two steps"):
        in_the_update(optimizer, lambda: (thread.start(), thread.join()))


@both
def test_and_one_that_ctrl_c_cut_short(tmp_path, kind):
    model, optimizer = build(kind)
    take_steps(optimizer, [0])
    try:
        in_the_update(optimizer, partial(signal.default_int_handler, signal.SIGINT, None))
    except KeyboardInterrupt:
        with pytest.warns(UserWarning, match="may mix two steps"):
            ss.save(tmp_path, model, optimizer)
    assert (tmp_path / "manifest.json").exists()


def deleting_its_arguments(save):
    def handler(number, frame):
        del number, frame
        save()

    return handler


def uninstalling_itself(save):
    def handler(signum, frame):
        signal.signal(signum, signal.SIG_IGN)
        save()
        signal.signal(signum, handler)

    return handler


HANDLERS = {
    "plain": lambda save: lambda number, frame: save(),
    "starred": lambda save: lambda *_: save(),
    "partial": lambda save: partial(lambda action, number, frame: action(), save),
    "deleting": deleting_its_arguments,
    "uninstalling": uninstalling_itself,
}


@both
@pytest.mark.parametrize("form", HANDLERS)
def test_a_handler_saves_between_steps_and_never_half_of_one(tmp_path, on_sigterm, kind, form):
    model, optimizer = build(kind)
    take_steps(optimizer, [0])
    on_sigterm(HANDLERS[form](partial(ss.save, tmp_path, model, optimizer)))
    terminate, expected = partial(signal.raise_signal, signal.SIGTERM), state_of(optimizer)
    with pytest.raises(SystemExit):  # a closure comes before any change
        optimizer.step(lambda: (terminate(), sys.exit()))
    with pytest.raises(ss.CheckpointError, match=r"interrupted a step.*set a flag"):
        in_the_update(optimizer, terminate)
    assert_identical(loaded(tmp_path, kind), expected)


def test_a_handler_does_not_save_what_is_still_being_loaded(tmp_path, on_sigterm):
    model, optimizer = build()
    take_steps(optimizer, [0])
    ss.save(tmp_path, model, optimizer)
    fresh = build()
    fresh[0].register_load_state_dict_post_hook(lambda *_: pending.pop()() if pending else None)
    pending = [partial(signal.raise_signal, signal.SIGTERM)]
    on_sigterm(lambda *_: ss.save(tmp_path, *fresh))
    with pytest.raises(ss.CheckpointError, match=r"interrupted samestep\.load"):
        ss.load(tmp_path, *fresh)
    assert_identical(loaded(tmp_path), state_of(optimizer))


def test_looking_at_the_stack_keeps_no_tensor_of_the_loop_alive(tmp_path):
    def loop(model, optimizer):
        alive = weakref.ref(activations := torch.ones(1))
        ss.save(tmp_path, model, optimizer)
        del activations
        return alive()

    assert loop(*build()) is None
