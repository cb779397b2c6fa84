"""The pytest plugin behind the suite. It is loaded only on request, with `-p`.

- A test that takes `backend` runs on every rank, in processes that the session keeps.
  One that takes `ranks` runs here, and sends them work.
- A test that takes `optimizer` runs for every registered one, unless it lists its own.
- A test gives `common` to each optimizer that it builds. A `trial` does so itself.
- In the matrix, a test's file is its column and its `optimizer` is its row.
"""

from __future__ import annotations

import fnmatch
import inspect
from collections.abc import Callable, Generator, Iterator
from typing import Any

import pytest

from samestep._errors import SetupError, UsageError
from samestep.backends.base import Backend
from samestep.backends.registry import backend_class
from samestep.compat_tests.runner.ranks import BackendLost, Facts, Ranks
from samestep.compat_tests.trials.subjects import subject_names
from samestep.compat_tests.trials.trial import Trial
from samestep.compat_tests.workloads.recipes import is_target
from samestep.processes.pool import RankPool

FACTS = pytest.StashKey[Facts]()
REFUSAL = pytest.StashKey[str]()  # why the backend says that it cannot run here
LACKING = pytest.StashKey[list[str]]()
SKIP_REASON = pytest.StashKey[str]()  # why a test may be skipped
_LOST_ROWS = pytest.StashKey[dict[str, str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("samestep").addoption
    add("--samestep-backend", default="cpu", help="the backend to judge")
    add("--samestep-ranks", type=int, default=1, help="how many local ranks")
    add("--samestep-optimizer", action="append", help="only this optimizer's checks")
    add("--samestep-fused", action="store_true", help="build every optimizer with fused=True")
    add("--samestep-timeout", type=float, default=120, help="seconds for one check")


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "needs(*capabilities): skip on a backend without them")
    config.addinivalue_line("markers", "several_ranks: leave out of a run on one rank")
    config.stash[_LOST_ROWS] = {}


def cell_of(item: pytest.Item) -> tuple[str | None, str]:
    """A test's cell in the matrix: its optimizer, if it has one, and its check."""
    callspec = getattr(item, "callspec", None)
    optimizer = callspec.params.get("optimizer") if callspec else None
    return optimizer, item.path.stem.removeprefix("test_")


def name_of(item: pytest.Item) -> str:
    """What reports and expected failures call a test, such as "reference::weights[sgd-float32]"."""
    return f"{cell_of(item)[1]}::{item.name.removeprefix('test_')}"


# Collecting


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    given = [marker.args[0] for marker in metafunc.definition.iter_markers("parametrize")]
    listed = [n.replace(",", " ").split() if isinstance(n, str) else n for n in given]
    if "optimizer" in metafunc.fixturenames and not any("optimizer" in names for names in listed):
        chosen = metafunc.config.getoption("--samestep-optimizer") or ()
        ports = dict.fromkeys(filter(is_target, chosen))
        metafunc.parametrize("optimizer", [*subject_names(), *ports])


@pytest.hookimpl(tryfirst=True)  # before -k, so that a stale expectation is always noticed
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    _mark_expected_failures(config, items)
    chosen = config.getoption("--samestep-optimizer")
    alone = config.getoption("--samestep-ranks") == 1
    left_out = {
        item
        for item in items
        if (chosen and cell_of(item)[0] not in chosen)
        or (alone and item.get_closest_marker("several_ranks"))
    }
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def _mark_expected_failures(config: pytest.Config, items: list[pytest.Item]) -> None:
    backend = config.getoption("--samestep-backend")
    try:
        expected = getattr(backend_class(backend), "expected_failures", {})
    except (SetupError, UsageError) as error:
        raise pytest.UsageError(str(error)) from error
    whole_suite = all(not argument.partition("::")[0].endswith(".py") for argument in config.args)
    for pattern, reason in expected.items():
        glob = pattern.replace("[", "[[]")  # brackets are part of a test's name
        matches = [item for item in items if fnmatch.fnmatchcase(name_of(item), glob)]
        if not matches and whole_suite:
            raise pytest.UsageError(
                f"The {backend} backend expects {pattern!r} to fail, but no test has such a "
                "name. Correct or remove it in `expected_failures`."
            )
        for item in matches:
            item.add_marker(pytest.mark.xfail(reason=reason, strict=True))


# Running


@pytest.fixture(scope="session")
def ranks(pytestconfig: pytest.Config) -> Iterator[Ranks]:
    """The ranks. If they cannot start, pytest gives every test that same error."""
    option = pytestconfig.getoption
    try:
        pool = RankPool(option("--samestep-backend"), option("--samestep-ranks"))
    except (SetupError, UsageError) as error:
        _refuse(pytestconfig, error)
    with pool:
        try:
            started = Ranks(pool, option("--samestep-timeout"))
        except SetupError as error:
            if error.__cause__ is not None:  # a rank raised it, rather than dying
                _refuse(pytestconfig, error)
            raise
        pytestconfig.stash[FACTS] = started.facts
        yield started


def _refuse(config: pytest.Config, error: Exception) -> None:
    config.stash[REFUSAL] = str(error)
    pytest.exit(str(error), pytest.ExitCode.USAGE_ERROR)


@pytest.fixture(scope="session")
def backend(ranks: Ranks) -> Ranks:
    """Stands in for the backend, which the test gets on each rank."""
    return ranks


@pytest.fixture
def common(pytestconfig: pytest.Config) -> dict[str, Any]:
    """The keywords for every optimizer that a check builds."""
    return {"fused": True} if pytestconfig.getoption("--samestep-fused") else {}


@pytest.fixture
def trial(optimizer: str, ranks: Ranks, common: dict[str, Any]) -> Trial:
    """The optimizer's run over all its options and dtypes."""
    return Trial(optimizer, ranks.count, ranks.facts.capabilities["float64"], **common)


@pytest.fixture(autouse=True)
def _declared_skips(request: pytest.FixtureRequest) -> None:
    if needed := [name for marker in request.node.iter_markers("needs") for name in marker.args]:
        capabilities = request.getfixturevalue("ranks").facts.capabilities
        if lacking := [name for name in dict.fromkeys(needed) if not capabilities[name]]:
            request.node.stash[LACKING] = lacking
            _skip(request, f"The backend lacks: {', '.join(lacking)}")


@pytest.fixture
def comparable(trial: Trial, request: pytest.FixtureRequest) -> None:
    """For a test against the reference. Without one, the rule in one process may stand in."""
    if trial.subject.reference is None:
        if trial.subject.own_exchange and trial.ranks > 1:
            _skip(request, "The optimizer has no reference, and one rank cannot mimic its exchange")
        request.node.user_properties.append(("own rule", True))


def _skip(request: pytest.FixtureRequest, reason: str) -> None:
    request.node.stash[SKIP_REASON] = reason
    pytest.skip(reason)


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> bool:
    names = inspect.signature(pyfuncitem.obj).parameters
    arguments: dict[str, Any] = {name: pyfuncitem.funcargs[name] for name in names}
    optimizer, check = cell_of(pyfuncitem)
    row, lost = optimizer or check, pyfuncitem.config.stash[_LOST_ROWS]
    if row in lost:  # each further try could cost the whole timeout
        raise BackendLost(lost[row])
    try:
        if "backend" in arguments:
            arguments.pop("backend").run(call_on_rank, pyfuncitem.obj, arguments)
        else:
            pyfuncitem.obj(**arguments)
    except BackendLost as error:
        if not pyfuncitem.get_closest_marker("xfail"):
            lost[row] = f"Not run after {name_of(pyfuncitem)}: {error}"
        raise
    return True


def call_on_rank(backend: Backend, test: Callable[..., None], arguments: dict[str, Any]) -> None:
    """Run a test that takes `backend`, on this rank."""
    try:
        test(backend=backend, **arguments)
    except (pytest.fail.Exception, pytest.skip.Exception) as outcome:  # these cannot be pickled
        raise AssertionError(f"{type(outcome).__name__}: {outcome}") from outcome


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(
    item: pytest.Item,
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and SKIP_REASON not in item.stash:
        report.outcome = "failed"
        report.longrepr = "The test was skipped, but the backend declares no missing capability."
    return report
