"""The report of `samestep compare`, as a browser reads it."""

import html
import math
import os
import re
import shutil

import pytest

from samestep.compat_tests.comparing import page
from samestep.compat_tests.comparing.results import BackendOutcome, Culprit, Difference
from samestep.quirks.findings import Finding
from tests.support import run

OFFLINE = """
--headless --no-sandbox --disable-gpu --disable-quic --no-first-run --disable-sync
--disable-background-networking --disable-component-update
""".split()  # noqa: SIM905


def hostile(place):
    return f'</table><img src="{place}"><script>document.title="{place}"</script>'


def test_a_browser_shows_the_charts_and_takes_names_as_text(tmp_path):
    if not (os.environ.get("CI") or shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    culprit = Culprit("operation", "b", hostile("call"), "backward", 2, 1, 0, hostile("module"))
    row = BackendOutcome(hostile("backend"), "differs", losses=[1, math.nan, 3], culprit=culprit)
    row.shares = row.layers[hostile("layer")] = [0, 0.5, math.inf]
    row.first_difference, row.notes = Difference(2, hostile("tensor"), 1, 0), [hostile("note")]
    row.findings = [Finding("operation", hostile("file"), 1, hostile("reason"), "")]
    rows = [BackendOutcome("cpu", "reference", losses=[1, 2, 3]), row]
    (file := tmp_path / "report.html").write_text(page.render(hostile("job"), rows), "utf-8")

    flags = *OFFLINE, "--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path}/profile"
    dom = run("chromium", *flags, "--dump-dom", file.as_uri()).stdout
    tags = re.findall(r"<(\w+)", dom)
    assert not {"img", "script", "link", "iframe"} & set(tags)
    assert (tags.count("svg"), tags.count("polyline"), dom.count("<td style=")) == (2, 3, 3)
    for place in ("job", "backend", "call", "module", "layer", "tensor", "note", "file", "reason"):
        assert hostile(place) in html.unescape(dom)
