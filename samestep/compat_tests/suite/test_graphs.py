"""Under a changing rate nothing recompiles or reads the host, or the IR carries all state."""

from dataclasses import replace

import pytest

from samestep.compat_tests.observing import count_graphs, find_frozen


@pytest.mark.needs("graphs")
@pytest.mark.parametrize("guarded", [False, True], ids=["plain", "guarded"])
def test_stable(ranks, trial, guarded):
    trial = replace(trial, guarded=guarded)
    if ranks.facts.capabilities["numbers"]:
        for counts in ranks.run(count_graphs, trial):
            assert "compilations" in counts, "The backend does not count its compilations"
            risen = {name: count for name, count in counts.items() if count}
            assert not risen, f"After step 2 there were more: {risen}"
    else:
        for frozen in ranks.run(find_frozen, trial):
            assert not frozen, f"The lowered step would never update: {', '.join(frozen[:6])}"
