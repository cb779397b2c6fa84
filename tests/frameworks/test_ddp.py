"""DistributedDataParallel, on two gloo ranks."""

import warnings
from functools import partial

import pytest
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel

import samestep as ss
from tests.frameworks import workload
from tests.support import assert_agree, assert_identical


def train(backend, build, *, wrapped=True, with_backend=False, bucket_views=False):
    model = workload.make_model()
    if wrapped:
        model = DistributedDataParallel(model, gradient_as_bucket_view=bucket_views)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer = build(model.named_parameters(), backend=backend if with_backend else None)
        sent = backend.bytes_sent
        workload.take_steps(model, optimizer, workload.make_batches(backend.rank, 2))
    said = [str(warning.message) for warning in caught if issubclass(warning.category, UserWarning)]
    return workload.weights_of(model), backend.bytes_sent - sent, said


def outcome(ranks, build, **how):
    """Rank 0's weights, bytes sent and warnings, once the ranks are known to agree."""
    first, second = ranks.run(partial(train, **how), build)
    assert_identical(first[0], second[0])
    return first


@pytest.mark.parametrize("bucket_views", [False, True])
@pytest.mark.parametrize("name", workload.PAIRS)
def test_it_matches_the_whole_batch_and_sends_nothing_itself(two_ranks, name, bucket_views):
    weights, sent, said = outcome(two_ranks, workload.PAIRS[name][0], bucket_views=bucket_views)
    assert_agree(weights, workload.expected_weights(name))
    assert (sent, said) == (0, [])


@pytest.mark.parametrize("bucket_views", [False, True])
def test_a_backend_as_well_warns_and_leaves_the_exchange_to_ddp(two_ranks, bucket_views):
    weights, sent, said = outcome(
        two_ranks, workload.PAIRS["lars"][0], with_backend=True, bucket_views=bucket_views
    )
    assert_agree(weights, workload.expected_weights("lars"))
    (warning,) = set(said)
    assert sent == 0 and "already averages these gradients" in warning


COMPRESSORS = {
    "dgc": partial(ss.DGCSGD, lr=0.1, momentum=0.9),
    "sparsified": partial(ss.SparsifiedSGD, lr=0.1),
    "vote": partial(ss.SignSGD, lr=0.01, majority_vote=True),
}


@pytest.mark.parametrize("with_backend", [False, True])
@pytest.mark.parametrize("name", COMPRESSORS)
def test_compression_warns_once_that_it_saves_nothing(two_ranks, name, with_backend):
    _, _, (warning,) = outcome(two_ranks, COMPRESSORS[name], with_backend=with_backend)
    assert "saves nothing" in warning


@pytest.mark.parametrize("name", COMPRESSORS)
def test_compression_without_the_wrapper_does_not_warn(two_ranks, name):
    _, sent, said = outcome(two_ranks, COMPRESSORS[name], wrapped=False, with_backend=True)
    assert sent > 0 and said == []


def train_with_sharded_state(backend):
    model = DistributedDataParallel(workload.make_model())
    options = workload.PAIRS["lars"][0].keywords
    optimizer = ZeroRedundancyOptimizer(model.parameters(), ss.LARS, **options)
    workload.take_steps(model, optimizer, workload.make_batches(backend.rank, 2))
    return workload.weights_of(model)


def test_zero_redundancy_can_shard_the_state(two_ranks):
    assert_agree(two_ranks.run(train_with_sharded_state), [workload.expected_weights("lars")] * 2)


def first_half(backend):
    model = DistributedDataParallel(workload.make_model())
    optimizer = workload.ours("adamw", model.named_parameters())
    workload.take_steps(model, optimizer, workload.make_batches(backend.rank, 2)[:3])
    return model.module.state_dict(), optimizer.state_dict()


def test_its_state_resumes_without_the_wrapper(two_ranks):
    weights, state = two_ranks.run(first_half)[0]
    model = workload.make_model()
    optimizer = workload.ours("adamw", reversed(list(model.named_parameters())))
    model.load_state_dict(weights)
    optimizer.load_state_dict(state)
    workload.take_steps(model, optimizer, workload.make_batches()[3:])
    assert_agree(workload.weights_of(model), workload.expected_weights("adamw"))
