"""Whatever happens to a tensor between steps, a kernel writes only where that tensor now is."""

import pytest
import torch
from torch import nn

import samestep as ss

SHAPE = (40, 50)
TARGETS = {
    "weight": lambda param, state: param,
    "gradient": lambda param, state: param.grad,
    "slot": lambda param, state: state["momentum_buffer"],
}
MOVES = {
    "replaced": lambda tensor: setattr(tensor, "data", tensor.data.clone()),
    "set_": lambda tensor: tensor.set_(tensor.clone()),
    "transposed": lambda tensor: setattr(tensor, "data", tensor.data.T.contiguous().T),
    "spread out": lambda tensor: setattr(
        tensor, "data", tensor.data.repeat_interleave(2, dim=1)[:, ::2]
    ),
    "reallocated": lambda tensor: tensor.untyped_storage().resize_(64 * tensor.nbytes),
    "shared": lambda tensor: tensor.share_memory_(),
}


def stepped(cls=ss.SGD, **options):
    generator = torch.Generator().manual_seed(0)
    params = [nn.Parameter(torch.randn(SHAPE, generator=generator)) for _ in range(2)]
    for param in params:
        param.grad = torch.randn(SHAPE, generator=generator)
    optimizer = cls(params, lr=0.1, momentum=0.9, **options)
    optimizer.step()
    return optimizer, params


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("target", TARGETS)
def test_a_tensor_that_has_moved_is_followed(target, move):
    (ours, params), (theirs, expected) = stepped(fused=True), stepped(torch.optim.SGD)
    tensor = TARGETS[target](params[1], ours.state[params[1]])
    old, before = tensor.data, tensor.data.clone()
    with torch.no_grad():
        MOVES[move](tensor)
    ours.step(), theirs.step()
    torch.testing.assert_close(params, expected)
    assert old.data_ptr() == tensor.data_ptr() or old.equal(before)


@pytest.mark.parametrize("left", [0, 400], ids=["freed", "shrunk"])
@pytest.mark.parametrize("options", [{}, {"max_grad_norm": 1e6}], ids=["plain", "clipped"])
@pytest.mark.parametrize("target", TARGETS)
def test_a_tensor_without_its_memory_is_refused_and_nothing_changes(target, options, left):
    optimizer, params = stepped(fused=True, **options)
    before = params[0].detach().clone()
    TARGETS[target](params[1], optimizer.state[params[1]]).untyped_storage().resize_(left)
    with pytest.raises(RuntimeError, match="freed or shrunk") as caught:
        optimizer.step()
    caught.value.__traceback__ = None  # printing such a tensor would crash
    assert params[0].equal(before)


@pytest.mark.parametrize("other", [torch.ones(3), torch.ones(SHAPE).T], ids=["short", "transposed"])
def test_a_gradient_of_another_shape_is_an_error(other):
    optimizer, params = stepped(fused=True)
    params[1].grad.data = other
    with pytest.raises(RuntimeError, match=r"size|shape"):
        optimizer.step()


def test_a_gradient_of_another_dtype_is_converted():
    (ours, params), (theirs, expected) = stepped(fused=True), stepped(torch.optim.SGD)
    params[1].grad.data = params[1].grad.data.half()
    expected[1].grad = params[1].grad.float()
    ours.step(), theirs.step()
    torch.testing.assert_close(params, expected)


def test_autograd_notices_each_write():
    optimizer, (param, _) = stepped(fused=True)
    free = torch.ones(SHAPE, requires_grad=True)
    stale = [(free * tensor).sum() for tensor in (param, optimizer.state[param]["momentum_buffer"])]
    untouched = (free * param.grad).sum()
    optimizer.step()
    for loss in stale:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    untouched.backward()


def test_a_weight_that_has_no_version_counter_is_updated():
    with torch.inference_mode():
        param = nn.Parameter(torch.zeros(SHAPE))
    param.data = torch.ones(SHAPE)  # an ordinary tensor now, but for its counter
    param.grad = torch.ones(SHAPE)
    ss.SGD([param], lr=0.25, fused=True).step()
    assert param.eq(0.75).all()


def test_a_sparse_gradient_is_refused_before_any_update(capfd):
    optimizer, params = stepped(fused=True)
    before, params[1].grad = params[0].detach().clone(), params[1].grad.to_sparse()
    with pytest.raises(RuntimeError, match="sparse"):
        optimizer.step()
    assert params[0].equal(before) and not capfd.readouterr().err


REPLACEMENTS = {
    "a slot": lambda opt, param: opt.state[param].update(momentum_buffer=torch.ones(SHAPE)),
    "a state": lambda opt, param: opt.state.update({param: {"momentum_buffer": torch.ones(SHAPE)}}),
    "all state": lambda opt, param: setattr(opt, "state", type(opt.state)(dict)),
    "the members": lambda opt, param: opt.param_groups[0]["params"].pop(),
}


@pytest.mark.parametrize("replacement", REPLACEMENTS)
def test_an_object_replaced_after_quiet_steps_is_followed(replacement):
    runs = stepped(fused=True), stepped(torch.optim.SGD)
    for optimizer, params in runs:
        for step in range(5):
            if step == 3:
                REPLACEMENTS[replacement](optimizer, params[1])
            optimizer.step()
    torch.testing.assert_close(runs[0][1], runs[1][1])


def test_a_lazy_copy_of_a_weight_keeps_its_values():
    optimizer, (param, _) = stepped(fused=True)
    copy, before = param.detach()._lazy_clone(), param.detach().clone()
    optimizer.step()
    assert copy.equal(before) and not param.equal(before)


def test_two_freed_weights_are_refused_though_both_lie_at_address_0():
    optimizer, params = stepped(fused=True)
    for param in params:
        param.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed or shrunk") as caught:
        optimizer.step()
    caught.value.__traceback__ = None
