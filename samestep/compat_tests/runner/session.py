"""The pytest session behind `samestep conform`, which reports each test as it ends."""

from __future__ import annotations

import os
import sys
from collections.abc import Generator
from multiprocessing.connection import Connection
from pathlib import Path

import pytest

from samestep.compat_tests.runner import plugin
from samestep.compat_tests.runner.results import CheckOutcome
from samestep.processes.pool import RankTraceback

_SUITE = str(Path(__file__).parent.with_name("suite"))


def run(launcher: Connection, arguments: list[str], folder: str) -> None:
    """Run the suite in `folder`, whatever pytest configuration and plugins the user has."""
    os.chdir(folder)  # vendors leave files behind
    for variable in [name for name in os.environ if name.startswith("PYTEST_")]:
        del os.environ[variable]
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    with open("pytest.log", "w") as log:
        os.dup2(log.fileno(), sys.__stdout__.fileno() if sys.__stdout__ else 1)
        os.dup2(log.fileno(), 2)
    Path("pytest.ini").write_text("[pytest]\nxfail_strict = true\n")
    isolation = ["-c", "pytest.ini", "--rootdir", _SUITE, "--confcutdir", _SUITE]
    settings = ["-p", "no:cacheprovider", "--strict-markers", "--tb=short", "--basetemp", "tmp"]
    status = pytest.main(
        [_SUITE, *isolation, *settings, *arguments], plugins=[plugin, _ProgressPlugin(launcher)]
    )
    sys.stdout.flush()
    sys.stderr.flush()
    launcher.send(("ended", int(status)))


class _ProgressPlugin:
    def __init__(self, launcher: Connection) -> None:
        self._launcher = launcher
        self._outcomes: dict[pytest.Item, CheckOutcome] = {}
        self._errors: dict[pytest.Item, BaseException] = {}
        self._reports: dict[pytest.Item, list[pytest.TestReport]] = {}

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        for item in session.items:
            optimizer, check = plugin.cell_of(item)
            self._outcomes[item] = CheckOutcome(plugin.name_of(item), check, optimizer)
        self._launcher.send(("collected", list(self._outcomes.values())))

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item, call: pytest.CallInfo[None]
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        self._reports.setdefault(item, []).append(report)
        if call.excinfo is not None and isinstance(call.excinfo.value, Exception):
            self._errors.setdefault(item, call.excinfo.value)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        result = yield
        if plugin.FACTS in item.config.stash:
            self._launcher.send(("facts", item.config.stash[plugin.FACTS]))
        self._launcher.send(("outcome", self._outcome(item)))
        return result

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if plugin.REFUSAL in session.config.stash:
            self._launcher.send(("refused", session.config.stash[plugin.REFUSAL]))

    def _outcome(self, item: pytest.Item) -> CheckOutcome:
        outcome, reports = self._outcomes[item], self._reports.pop(item)
        error = self._errors.pop(item, None)
        outcome.seconds = round(sum(r.duration for r in reports if r.when == "call"), 3)
        outcome.own_rule = ("own rule", True) in item.user_properties
        if failed := next((report for report in reports if report.failed), None):
            output = "".join(text for _, text in reports[-1].sections)[-4000:]
            outcome.message = _summary(error) if error else failed.longreprtext
            outcome.details = f"{failed.longreprtext}\n{output}".strip()
            if outcome.message.startswith("[XPASS(strict)]"):
                reason = outcome.message.partition(" ")[2]
                outcome.message = f"The test passed, but was expected to fail: {reason}"
        elif expected := [report.wasxfail for report in reports if hasattr(report, "wasxfail")]:
            outcome.status, outcome.message = "xfail", expected[0]
        elif plugin.SKIP_REASON in item.stash:
            outcome.status, outcome.message = "skip", item.stash[plugin.SKIP_REASON]
            outcome.lacking = item.stash.get(plugin.LACKING, [])
        else:
            outcome.status = "pass"
        return outcome


def _summary(error: BaseException) -> str:
    lines = [line for line in str(error).splitlines() if line.strip()]
    if isinstance(error, AssertionError) and isinstance(error.__cause__, RankTraceback):
        # On a rank, pytest has not rewritten a bare `assert` to explain itself.
        source = str(error.__cause__).splitlines()
        lines = lines or [line.strip() for line in source if line.strip().startswith("assert")][-1:]
    elif isinstance(error, AssertionError):  # in this process it has, at length
        lines = lines[: next((n for n, s in enumerate(lines) if n and s.startswith("assert")), 6)]
    text = "\n".join(lines[:6])
    return text if isinstance(error, AssertionError) and text else f"{type(error).__name__}: {text}"
