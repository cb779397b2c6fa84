"""The six-line port, on real XLA."""

from tests.ported_script import assert_port_follows_the_plain_script


def test_the_port_follows_the_plain_script():
    assert_port_follows_the_plain_script("xla")
