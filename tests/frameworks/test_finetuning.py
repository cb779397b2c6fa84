"""One GPT-2 run, handed from backend to backend and so from one version of torch to another."""

import re
import sys

import pytest

import samestep as ss
from examples import finetune_gpt2
from tests.finetuning import parse, plain_losses, write_job
from tests.support import env_python, run


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    return write_job(tmp_path_factory.mktemp("gpt2"))


def on_the_cpu(*arguments):
    return finetune_gpt2.finetune(ss.get_backend("cpu"), *parse(*arguments))


def test_a_relay_of_backends_follows_the_plain_loop(job, tmp_path):
    hand_over = ["--resume", tmp_path / "run", "--save", tmp_path / "run"]
    losses = on_the_cpu(*job, "--steps", 3, "--save", tmp_path / "run")
    for python, backend, ranks in [
        (sys.executable, "horovod", 2),
        (env_python("xla"), "xla", 1),
        (env_python("cerebras"), "cerebras:cpu", 1),
    ]:
        flags = ["--backend", backend, "--ranks", ranks, "--steps", len(losses) + 3]
        done = run(
            python, finetune_gpt2.__file__, *job, *hand_over, *flags, env={"PJRT_DEVICE": "CPU"}
        )
        assert f"{backend} on " in done.stdout
        losses += map(float, re.findall(r"step \d+: loss (\S+)", done.stdout))
    losses += on_the_cpu(*job, *hand_over, "--steps", 15)

    expected = plain_losses(job, steps=15)
    assert expected[-1] < expected[0] - 1
    assert losses == pytest.approx(expected, abs=1e-5, rel=0)


def test_a_finished_run_takes_no_more_steps(job, tmp_path):
    on_the_cpu(*job, "--steps", 2, "--save", tmp_path / "run")
    assert on_the_cpu(*job, "--steps", 1, "--resume", tmp_path / "run") == []


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (None, [], "No such file"),
        (b"\xff\xfe", [], "'utf-8' codec"),
        (b"too short", [], "has only 9 tokens"),
        (b"x" * 99, ["--context", 17], "reads 16 tokens at most"),
        (b"x" * 99, ["--steps", 0], "must be 1 or more"),
        (b"x" * 99, ["--resume", "nowhere"], "nowhere"),
    ],
)
def test_bad_input_is_explained(job, tmp_path, monkeypatch, capsys, text, flags, message):
    if text is not None:
        (tmp_path / "text").write_bytes(text)
    arguments = ["finetune_gpt2.py", tmp_path / "text", *job[1:], "--backend", "cpu", *flags]
    monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
    with pytest.raises(SystemExit, match="2"):
        finetune_gpt2.main()
    assert message in capsys.readouterr().err
