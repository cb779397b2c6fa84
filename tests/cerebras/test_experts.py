"""Mixtures of experts through the vendor's tracer."""

import pytest

from tests import experts
from tests.cerebras.test_models import in_a_fork


@pytest.mark.parametrize("name", ["pairs", "two masks", "checkpointed", "groups"])
def test_it_lowers_and_has_the_weights_of_plain_torch(tracer, cpu_mode, name):
    assert tracer.run(in_a_fork, experts.refusal, name) == [set()]
    cpu_mode.run(experts.check, name)


@pytest.mark.parametrize("name", ["mean", "write in a turn", "counted"])
def test_what_padding_would_change_is_refused_at_its_line(tracer, name):
    assert tracer.run(in_a_fork, experts.refusal, name) == [{"dynamic-shape"}]
