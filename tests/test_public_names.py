"""Today's public names, so that none is added by accident. `UPDATE_DOCS=1` records them."""

import os
from pathlib import Path

from tests import surface

PINNED = Path(__file__).with_name("public_names.txt")


def test_the_public_surface_is_the_pinned_one():
    found = sorted([*surface.names(), *surface.flags()])
    if os.environ.get("UPDATE_DOCS"):
        PINNED.write_text("\n".join(found) + "\n")
    assert found == PINNED.read_text().splitlines()
