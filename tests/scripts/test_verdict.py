"""What `strict` says of a script."""

import json

from tests.scripts import support


def test_a_portable_script_passes_and_trains_as_it_would(tmp_path):
    script = support.write(tmp_path, support.SCHEDULED)
    support.assert_trains_like_plain_torch(script, "--backend", "strict")


def test_one_report_has_every_finding_at_the_scripts_own_line(tmp_path):
    (packages := tmp_path / "site-packages").mkdir()
    support.write(packages, "def positive(x): return x[x > 0]", "", "library.py")
    source = """
    sys.path.append(os.path.abspath("site-packages"))
    import library
    model.cuda()
    for x, y in loader:  # here: its last batch is short
        update(F.cross_entropy(model(x.cuda()), y.cuda()))
    for x, y in DataLoader(data, 7):
        update(library.positive(model(x.cuda())).sum())  # here
    model(points.cuda())  # here
    print("the end")
    """
    script = support.write(tmp_path, source)
    done = support.samestep_run(script, "--json", "--backend", "strict", status=1)
    findings = json.loads(done.stdout)["findings"]
    lines = enumerate(script.read_text().splitlines(), 1)
    expected = {number for number, line in lines if "# here" in line}
    assert {finding["file"] for finding in findings} == {str(script)}
    assert {finding["line"] for finding in findings} >= expected  # and the calls that follow suit
    assert any(finding["reason"].startswith("In library.py:1: ") for finding in findings)
    assert "the end" in done.stderr and done.stderr.count("Fix: ") == len(findings)


def test_a_script_that_never_uses_the_device_gets_no_pass(tmp_path):
    script = support.write(tmp_path, "model(points).sum().backward()  # here")
    support.assert_refused(script, "--backend", "strict", saying="would train on the host")
