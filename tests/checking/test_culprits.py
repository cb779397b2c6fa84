"""A sample of benchmarks/faults: `samestep compare` finds a fault, and spares rounding."""

import json
import sys

import pytest

from benchmarks.faults import judging
from tests.scripts.support import write
from tests.support import run

SAMPLE = """
biased_statistics replaced_kernel late_drift half_softmax no_bias_gradient detached
ignored_strides stale_weight double_update wrong_average lost_rank unscaled_dropout wrong_fusion
rounded_weights other_batches one_column_short wrong_accumulation one_mask_for_all
""".split()  # noqa: SIM905


def test_planted_faults_are_located():
    assert judging.planted(SAMPLE) == {name: [] for name in SAMPLE}


def test_other_rounding_and_other_masks_are_no_faults():
    rounding, masks = judging.rows("planted", ["wide_products", "own_masks"], "--steps=4")
    assert (rounding["status"], masks["status"]) == ("agrees", "agrees")
    assert max(rounding["gaps"]) > 0 and rounding["margin"] > 1


def test_bfloat16_on_xla_agrees_by_its_calls():
    (row,) = judging.rows("convolutional_bfloat16_topk", ["xla"], "--steps=2")
    assert row["status"] == "agrees" and "each call was also judged" in row["notes"][0]
    assert max(row["gaps"]) > 1e-4, "which a fixed tolerance would call a difference"


def test_a_fault_of_xla_s_own_is_located_and_shown_without_samestep(tmp_path):
    row = judging.of_xla("elu", "--repro", repro := tmp_path / "repro.py")
    found = {key: row["culprit"][key] for key in ("operation", "module", "phase", "step")}
    assert found == {"operation": "elu", "module": "Quirky", "phase": "backward", "step": 1}
    assert row["tag"] == "elu" and row["culprit"]["error"] > row["culprit"]["allowed"]
    assert "shows the fault without samestep" in row["notes"][0]
    assert "samestep" not in repro.read_text() and "import torch_xla" in repro.read_text()


SCRIPT = """
model.insert(1, nn.Dropout(float(sys.argv[1])))
model.cuda()
for epoch in range(3):
    for x, y in loader:
        noisy = x.cuda() + torch.randn_like(x, device="cuda") / 10
        update(F.cross_entropy(model(noisy), y.cuda()))  # here
    torch.save(model.state_dict(), "model.pt")
"""


@pytest.fixture
def compare_script(tmp_path):
    def compare(source, backends, status):
        flags = f"--backends={backends}", f"--python=xla={judging.XLA_PYTHON}"
        command = "-m", "samestep", "compare", write(tmp_path, source), "--json"
        arguments = *command, *flags[: 1 + ("xla" in backends)], "--", 0.3, "--json"
        env = judging.install(tmp_path)
        done = run(sys.executable, *arguments, env=env, cwd=tmp_path, status=status)
        return json.loads(done.stdout)["backends"][1:]

    return compare


def test_a_script_with_dropout_and_noise(compare_script, tmp_path):
    (tmp_path / "model.pt").write_text("the user's")
    xla, faulty = compare_script(SCRIPT, "cpu,xla,tanh_gradient", status=1)
    assert xla["status"] == "agrees" and xla["notes"] == [
        "The job ended, or saved a file, after step 5."
    ]
    culprit, lines = faulty["culprit"], (tmp_path / "script.py").read_text().splitlines()
    assert (culprit["operation"], culprit["module"]) == ("tanh (aten.tanh_backward)", "2")
    assert lines[culprit["line"] - 1].endswith("# here")
    assert (tmp_path / "model.pt").read_text() == "the user's"


FILES = """
import shutil
os.makedirs("new")
shutil.rmtree("old")
log = open("log.txt", "w")
torch.save(model.cuda().state_dict(), "first.pt")
for x, y in loader:
    with torch.autocast("cuda"):
        loss = F.cross_entropy(model(x.to("cuda")), y.cuda())
    update(loss)
    print(loss.item(), file=log, flush=True)
os.rename("log.txt", "new/log.txt")
with open("model.pt", "wb") as file:
    torch.save(model.state_dict(), file)
"""


def test_a_script_in_mixed_precision_leaves_all_files_as_they_were(compare_script, tmp_path):
    (tmp_path / "old" / "inner").mkdir(parents=True)
    for name in (names := ("old/inner/model.pt", "log.txt", "first.pt", "model.pt")):
        (tmp_path / name).write_text(name)
    (row,) = compare_script(FILES, "cpu,wide_products", status=0)
    assert row["status"] == "agrees" and len(row["gaps"]) == 5
    assert tuple((tmp_path / name).read_text() for name in names) == names
    assert not (tmp_path / "new").exists()


def test_a_script_that_trains_nothing_is_undecided(compare_script):
    (row,) = compare_script("model.cuda()(points.cuda())", "cpu,cpu", status=1)
    assert row["status"] == "undecided" and "no step" in row["error"]
