"""Under a changing lr nothing recompiles or reads the host, or the IR carries all state."""

from dataclasses import replace

import pytest

from samestep.compat_tests.suite.judging import assert_graphs_stable
from samestep.compat_tests.trials.observing import find_frozen, observe


@pytest.mark.needs("graphs")
@pytest.mark.parametrize("guarded", [False, True], ids=["plain", "guarded"])
def test_stable(ranks, trial, guarded):
    trial = replace(trial, guarded=guarded)
    by_rank = ranks.once(observe, trial)
    if ranks.facts.capabilities["numbers"]:
        for observed in by_rank:
            assert "compilations" in observed.risen, "The backend does not count its compilations"
            assert_graphs_stable(observed)
    else:
        assert by_rank[0].lowering is not None, "The backend does not show what it lowered"
        for frozen in ranks.run(find_frozen, trial, by_rank[0].lowering):
            assert not frozen, f"The lowered step would never update: {', '.join(frozen[:6])}"
