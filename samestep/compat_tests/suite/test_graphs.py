"""Under a changing rate nothing recompiles or reads the host, or the IR carries all state."""

from dataclasses import replace

import pytest

from samestep.compat_tests.trials.observing import find_frozen, observe


@pytest.mark.needs("graphs")
@pytest.mark.parametrize("guarded", [False, True], ids=["plain", "guarded"])
def test_stable(ranks, trial, guarded):
    trial = replace(trial, guarded=guarded)
    everyone = ranks.once(observe, trial)
    if ranks.facts.capabilities["numbers"]:
        for notes in everyone:
            assert "compilations" in notes.risen, "The backend does not count its compilations"
            risen = {name: count for name, count in notes.risen.items() if count}
            assert not risen, f"After step 2 there were more: {risen}"
    else:
        assert everyone[0].lowering is not None, "The backend does not show what it lowered"
        for frozen in ranks.run(find_frozen, trial, everyone[0].lowering):
            assert not frozen, f"The lowered step would never update: {', '.join(frozen[:6])}"
