"""What 0.2.0 stored of a step that it captured, and that now steps as itself, opens whole.

The file has each port after 3 steps, pickled, with its state dict. Never write it again.
"""

import pickle

import pytest
import torch

import samestep as ss
from tests.porting import specimens
from tests.porting.harness import assert_same, take, weights
from tests.support import ROOT


@pytest.mark.parametrize("cls", [specimens.KeepsStateOnParameters, specimens.Logs])
@pytest.mark.parametrize("is_pickled", [True, False])
def test_a_stored_port_goes_on(cls, is_pickled):
    stored = pickle.loads((ROOT / "tests/porting/data/pickles-0.2.0-ports.pkl").read_bytes())
    pickled, values, saved = stored[cls.__name__]
    with pytest.warns(ss.SamestepWarning, match="steps as itself"):
        port = (
            pickle.loads(pickled) if is_pickled else ss.port(cls)(map(torch.nn.Parameter, values))
        )
    if not is_pickled:
        port.load_state_dict(saved)
    take(port, range(3, 6))
    original = cls(weights())
    take(original, range(6))
    assert_same(port, original)
