"""An optimizer around any update, and a plain loop that takes the same steps."""

import torch

import samestep as ss
from samestep.optimizers import Rule, norm

SHAPES = [(7, 5), (7, 5), (5,), (3, 2, 2, 3), (2, 3, 4), (1,), ()]


class Around(ss.Optimizer):
    """Momentum on `direction(weight, grad)`, in a rule that is declared as `kind` says."""

    elementwise = True

    def __init__(self, params, direction, kind="elementwise", **common):
        self._direction, self._kind = direction, kind
        super().__init__(params, {"lr": 0.1}, **common)

    def slots(self, param, group):
        return [ss.Slot("velocity")]

    def rule_for(self, param, group):
        return Rule(self.rule, self._kind == "elementwise", self._kind == "any_shape")

    def rule(self, weight, grad, state, options):
        velocity = state["velocity"] / 2 + self._direction(weight, grad)
        return weight - options.lr * velocity, {"velocity": velocity}


class Plain(torch.optim.Optimizer):
    """The same, one whole tensor after another."""

    def __init__(self, params, direction):
        super().__init__(params, {})
        self._direction = direction

    @torch.no_grad()
    def step(self):
        for param in (param for group in self.param_groups for param in group["params"]):
            velocity = self.state[param].get("velocity", 0) / 2 + self._direction(param, param.grad)
            self.state[param]["velocity"] = velocity
            param.sub_(0.1 * velocity)


def _centralized(grad):
    return grad - grad.mean(tuple(range(1, grad.ndim)), keepdim=True) if grad.ndim > 1 else grad


def _swallowing(grad):
    try:
        return grad * grad.shape[1]
    except Exception:
        return grad


def _asking_anyway(grad, on):
    count = grad.numel()
    return grad / count**0.5 * (3 if on and count == 24 else 1)


#: None is elementwise while `on`, and most are until then.
NOT_ELEMENTWISE = {
    "centralizes": lambda grad, on: _centralized(grad) if on else grad,
    "reads ndim": lambda grad, on: grad * (2 if on and grad.ndim == 4 else 1),
    "one size only": _asking_anyway,
    "takes a norm": lambda grad, on: grad / (1 + norm(grad)) if on else grad,
    "a norm that seldom matters": lambda grad, on: grad / (grad.norm() / 9).clamp(min=1),
    "counts": lambda grad, on: grad / grad.numel() ** 0.5 if on else grad,
    "the last dimension": lambda grad, on: grad - grad.mean(-1, keepdim=True) if on else grad,
    "transposes": lambda grad, on: grad.transpose(0, -1).reshape_as(grad) if on else grad,
    "shifts": lambda grad, on: grad.roll(1) if on else grad,
    "branches on a value": lambda grad, on: grad / 2 if on and grad.sum() > 0 else grad,
    "catches errors": lambda grad, on: _swallowing(grad) if on else grad,
}
NOISE = {
    "randn_like": lambda grad: torch.randn_like(grad),
    "randn": lambda grad: torch.randn(grad.shape, device=grad.device),
    "in place": lambda grad: torch.empty_like(grad).uniform_(),
    "for matrices only": lambda grad: torch.randn_like(grad) if grad.ndim == 2 else 0,
    "one number": lambda grad: torch.rand((), device=grad.device),
}
