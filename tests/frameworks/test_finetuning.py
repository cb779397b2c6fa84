"""One fine-tuning run, handed between backends and so between versions of torch."""

import re
import sys

import pytest

import samestep as ss
from examples import finetune
from tests.finetuning import parse, plain_losses, write_job
from tests.support import env_python, run

TEXT = b"xx\n\n" * 9


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("llama"))


def in_this_process(*arguments):
    *data, args = parse(*arguments)
    backend = ss.get_backend(args.backend or "cpu")
    try:
        return finetune.finetune(backend, *data, args)
    finally:
        backend.seed(0)  # or other tests' dropout would be portable


@pytest.mark.parametrize("flags", [[], ["--accumulation", 2, "--backend", "strict"]])
def test_it_follows_the_plain_loop(job, flags):
    losses, held_out = in_this_process(*job, "--steps", 12, *flags)
    expected, expected_held_out = plain_losses(job, steps=12)
    assert expected[-1] < expected[0] - 1
    assert losses + held_out == pytest.approx(expected + expected_held_out, abs=1e-5, rel=0)


def test_a_relay_of_backends_follows_an_unbroken_run(job, tmp_path):
    job = [*job, "--dropout", 0.2, "--evaluate-every", 3]
    hand_over = ["--resume", tmp_path / "run", "--save", tmp_path / "run"]
    losses, held_out = in_this_process(*job, "--steps", 3, "--save", tmp_path / "run")
    for python, backend, ranks in [
        (sys.executable, "horovod", 2),
        (env_python("xla"), "xla", 1),
        (env_python("cerebras"), "cerebras:cpu", 1),
    ]:
        flags = ["--backend", backend, "--ranks", ranks, "--steps", len(losses) + 3]
        flags += ["--accumulation", ranks]
        done = run(python, finetune.__file__, *job, *hand_over, *flags, env={"PJRT_DEVICE": "CPU"})
        assert f"{backend} on " in done.stdout
        losses += map(float, re.findall(r"step \d+: loss (\S+)", done.stdout))
        held_out += map(float, re.findall(r"held-out loss (\S+)", done.stdout))
    last_losses, last_held_out = in_this_process(*job, *hand_over, "--steps", 15)

    expected, expected_held_out = in_this_process(*job, "--steps", 15)
    assert losses + last_losses == pytest.approx(expected, abs=1e-5, rel=0)
    assert held_out + last_held_out == pytest.approx(expected_held_out, abs=1e-5, rel=0)
    assert expected[0] != pytest.approx(plain_losses(job, steps=1)[0][0], abs=1e-3)


def test_mixed_precision_changes_only_the_last_digits(job):
    (narrow,), (wide,) = (
        in_this_process(*job, "--steps", 1, *flags)[0] for flags in (["--bf16"], [])
    )
    assert 0 < abs(narrow - wide) < 0.05


def test_a_finished_run_takes_no_more_steps(job, tmp_path):
    in_this_process(*job, "--steps", 2, "--save", tmp_path / "run")
    assert in_this_process(*job, "--steps", 1, "--resume", tmp_path / "run") == ([], [])


@pytest.fixture(scope="module")
def saved(job, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "run"
    in_this_process(*job, "--dropout", 0.2, "--steps", 2, "--save", path)
    return [*job, "--dropout", 0.2, "--steps", 7, "--resume", path]


def test_a_resumed_run_has_the_checkpoints_seed_and_decay(saved):
    assert in_this_process(*saved, "--seed", 9, "--ema", 0.9) == in_this_process(*saved)


@pytest.mark.parametrize("flags", [["--batch-size", 2], ["--context", 8]])
def test_a_resume_on_other_batches_is_refused(saved, flags):
    with pytest.raises((ValueError, ss.CheckpointError), match="batches"):
        in_this_process(*saved, *flags)


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (None, [], "No such file"),
        (b"\xff\xfe", [], "'utf-8' codec"),
        (b"too short", [], "has 0 paragraphs"),
        (TEXT, ["--context", 17], "reads 16 tokens at most"),
        (TEXT, ["--steps", 0], "must be 1 or more"),
        (TEXT, ["--accumulation", 3], "must be a multiple"),
        (TEXT, ["--dropout", 1], "less than 1"),
        (TEXT, ["--ema", 2], "from 0 to 1"),
        (TEXT, ["--resume", "nowhere"], "nowhere"),
    ],
)
def test_bad_input_is_explained(job, tmp_path, monkeypatch, capsys, text, flags, message):
    if text is not None:
        (tmp_path / "text").write_bytes(text)
    arguments = ["finetune.py", tmp_path / "text", *job[1:], "--backend", "cpu", *flags]
    monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
    with pytest.raises(SystemExit, match="2"):
        finetune.main()
    assert message in capsys.readouterr().err
