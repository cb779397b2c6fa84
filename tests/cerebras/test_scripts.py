"""`samestep run` on Cerebras's CPU mode and tracer."""

import json

from tests.scripts import support


def test_a_script_trains_and_resumes_in_the_cpu_mode(tmp_path):
    script = support.write(tmp_path, support.RESUMING)
    support.assert_trains_like_plain_torch(script, "--backend", "cerebras:cpu")


def test_its_loop_lowers_and_it_ends_where_it_needs_a_value(tmp_path):
    script = support.write(tmp_path, support.SCHEDULED)
    done = support.samestep_run(script, "--json", "--backend", "cerebras:validate")
    result, lines = json.loads(done.stdout), script.read_text().splitlines()
    (loop,) = result["lowered"]
    assert lines[loop["line"] - 1].endswith("# trains")
    assert loop["carried"] >= 10  # five weights, and their momenta
    assert result["stopped_at"] == f"{script}:{len(lines)}"
    assert not (tmp_path / "model.pt").exists()


def test_a_script_without_a_loader_is_refused_before_the_tracer_fails(tmp_path):
    script = support.write(tmp_path, "update(model.cuda()(points.cuda()).sum())  # here")
    support.assert_refused(script, "--backend", "cerebras:validate", saying="only a loader")
