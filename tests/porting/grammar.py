"""Writes small optimizers from what people do in one, and sets each beside its port.

    python -m tests.porting.grammar 1000    # CI takes a sample

A program is a module: an optimizer, the objects around it, and what its loop changes in mid-run.
"""

import collections
import linecache
import random
import sys
import textwrap
import types
import warnings

import numpy as np
import torch

import samestep as ss
from tests.porting.harness import drawn

STEPS = 12
HELPERS = """
GAIN = 1.0

def marked(p):
    return getattr(p, "gain", 1.0)
"""
SURROUNDINGS = """
import argparse, collections, copy, dataclasses, functools, math, operator, os, random, time, types
import numpy as np
import torch
from torch import nn

class Special(nn.Parameter):
    pass

class Attributes(dict):
    __getattr__ = dict.__getitem__

@dataclasses.dataclass(slots=True)
class Config:
    gain: float = 1.0
    unread: int = 0

    def value(self):
        return self.gain

class Defaults:
    gain = 1.0

model = nn.ParameterList([nn.Parameter(START[0]), Special(START[1]), nn.Parameter(START[2])])
model.register_buffer("gain", torch.tensor(1.0))
params, p0 = list(model), model[0]
teacher = copy.deepcopy(model).requires_grad_(False)
twins = dict(zip(params, teacher))
no_decay, scales, ids = {params[1]}, {params[0]: 0.5}, [id(params[2])]
args = argparse.Namespace(gain=1.0, first=1.0, unread=0)
config, plain, dotted = Config(), types.SimpleNamespace(gain=1.0), Attributes(gain=1.0)
settings, recent = {"inner": {"gain": 1.0}}, collections.deque([1.0], maxlen=2)
array, tensor, seen = np.ones(2), torch.ones(()), []
bound, fetch = config.value, functools.partial(operator.getitem, settings["inner"], "gain")
GAIN, CALLS = 1.0, 0

def counter():
    gain = 1.0
    def get():
        return gain
    def put(value):
        nonlocal gain
        gain = value
    return get, put

get, put = counter()
dispatched = functools.singledispatch(lambda other: 1.0)
dispatched.register(torch.Tensor, (lambda read: lambda p: read())(get))

class Mine(torch.optim.Optimizer):
    boost = 1.0
    share = property(
        lambda self: self.param_groups[0]["beta"],
        lambda self, value: self.param_groups[0].update(beta=value),
    )

    def __init__(self, groups, args, given):
        super().__init__(groups, {"lr": 0.05, "beta": 0.9, "kind": "a", "factors": given})
        self.args, self.given, self.config, self.model = args, given, config, model
        self.first, self.gain, self.calls, self.warmth, self.power = args.first, 1.0, 0, 0.0, 1
        self.cache = [[None, None] for _ in range(3)]

    @torch.no_grad()
    def step(self, closure=None):
        global CALLS
        self.calls += 1
{before}
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is None:
                    continue
                state = self.state[p]
                if "m" not in state:
                    state["step"], state["m"] = 0, torch.zeros_like(p)
                state["step"] += 1
                t, u = state["step"], p.grad
{each}
                state["m"].lerp_(u, 1 - group["beta"])
                p.sub_(state["m"], alpha=group["lr"])
"""
#: A factor of the update, and how the loop changes it to `v`.
FACTORS = {
    "self.args.gain": "args.gain = v",
    "self.first": "args.first = v",
    "vars(args)['gain']": "args.gain = v",
    "getattr(args, 'ga' + kind[:0] + 'in')": "args.gain = v",
    "getattr(args, 'late', 1.0)": "args.late = v",
    "operator.attrgetter('gain')(args)": "args.gain = v",
    "self.config.gain": "config.gain = v",
    "dataclasses.asdict(config)['gain']": "config.gain = v",
    "copy.copy(plain).gain": "plain.gain = v",
    "bound()": "config.gain = v",
    "fetch()": "settings['inner']['gain'] = v",
    "dotted.gain": "dotted['gain'] = v",
    "recent[-1]": "recent.append(v)",
    "self.given[0]": "given[0] = v",
    "float(array[1])": "array[1] = v",
    "tensor": "tensor.data.fill_(v)",
    "tensor.data.item()": "tensor.data = torch.tensor(v)",
    "self.model.gain": "model.gain.fill_(v)",
    "(1.0 if model.training else 0.5)": "model.train(v > 1)",
    "GAIN": "GAIN = v",
    "globals()['GAIN']": "GAIN = v",
    "Defaults.gain": "Defaults.gain = v",
    "self.boost": "Mine.boost = v",
    "self.gain": "optimizer.gain = v",
    "getattr(self, 'extra', 1.0)": "optimizer.extra = v",
    "self.defaults['beta']": "optimizer.defaults['beta'] = v",
    "get()": "put(v)",
    "torch.tensor([tensor, tensor]).mean()": "tensor.fill_(v)",
    "(0.5 if plain == types.SimpleNamespace(gain=1.0) else 1.0)": "plain.gain = v",
    "next(iter(scales.values()))": "scales[params[1]] = v; scales[p0] = scales.pop(p0)",
    "group['factors'][0]": "given[0] = v",
    "(1.0 if teacher[0].requires_grad else 0.5)": "teacher.requires_grad_()",
    "getattr(p.grad, 'gain', 1.0)": "params[0].grad is None or setattr(params[0].grad, 'gain', v)",
    "dispatched(p)": "put(v)",
    "group['beta']": "groups[0]['beta'] = v",
    "self.share": "optimizer.share = v",
    "helpers.GAIN": "helpers.GAIN = v",
    "helpers.marked(p)": "params[1].gain = v",
    "helpers.marked(p) * 1": "params[0].gain = torch.tensor(v)",
    "float(os.environ.get(VARIABLE, 1))": "os.environ[VARIABLE] = str(v)",
    "state.get('given', 1.0)": "optimizer.state[params[0]]['given'] = v",
    "(0.5 if p in no_decay else 1.0)": "no_decay.add(params[0])",
    "(0.5 if id(p) in ids else 1.0)": "ids.append(id(params[0]))",
    "scales.get(p, 1.0)": "scales[params[2]] = v",
    "(0.5 if isinstance(p, Special) else 1.0)": "args.unread += 1",
    "(0.5 if type(p) is nn.Parameter else 1.0)": "config.unread += 1",
    "(0.5 if kind == 'a' else 1.0)": "optimizer.param_groups[0]['kind'] = 'b'",
    "{'3': 0.5, '7': 2.0}.get(str(t), 1.0)": "pass",
    "{'2': 0.5}.get(f'{self.calls}', 1.0)": "pass",
    "[1.0, 0.5, 0.25][t % 3]": "pass",
    "[1.0, 0.5][self.calls % 2]": "optimizer.calls = 4",
    "1 / math.sqrt(self.calls)": "optimizer.calls = 0",
    "(0.5 if t * 0.1 <= 0.7 else 1.0)": "optimizer.param_groups[1]['lr'] = v / 10",
    "(0.5 if t / 10 > 0.3 else 1.0)": "optimizer.param_groups[0]['beta'] = v / 3",
    "math.floor(t * 0.7) / 5": "pass",
    "1 / (9 - t)": "pass",
    "1 / p.grad.norm().item()": "pass",
    "(1.0 if time.time() > 0 else 0.0)": "pass",
    "random.random()": "pass",
    "np.random.rand()": "pass",
    "torch.rand(())": "pass",
}
EACH = [
    "u = u + 0.1 * (p - twins[p])",
    "twins[p].lerp_(p, 0.5)",
    "twins[p].data.mul_(0.9)",
    "p.seen = t",
    "if t == 3 and p is params[0]:\n    p.requires_grad_(False)",
    "if not u.isfinite().all():\n    raise FloatingPointError('not finite')",
    "assert t != 10, f'step {t}'",
    "if u.norm() > p.norm():\n    u = u / 3",
    "if t % 4 == 0:\n    state['m'].zero_()",
    "if t > 4:\n    u = u + state.setdefault('anchor', p.clone()) - p",
    "try:\n    u = u / (t - 3) if 1 / (t - 3) else u\nexcept ZeroDivisionError:\n    u = -u",
    "try:\n    u = u / torch.linalg.cholesky(u.sum().reshape(1, 1)).sum().clamp(min=1)\n"
    "except RuntimeError:\n    u = u / 2",
    "try:\n    u = u * math.sqrt(u.sum().item())\nexcept Exception:\n    pass",
    "entry = self.cache[t % 3]\nif entry[0] != t:\n    entry[:] = t, group['lr'] * 9\n"
    "u = u * entry[1]",
    "state.setdefault('past', []).append(u.clone())\nu = sum(state['past']) / t",
    "import math as inner\nu = u * inner.cos(t)",
    "u, p.grad = u.clone(), None",
]
BEFORE = [
    "CALLS += 1",
    "seen.append(self.gain)",
    "args.unread += 1",
    "array[0] += 1",
    "model.gain.mul_(0.9)",
    "self.param_groups[0]['lr'] *= 0.9",
    "self.warmth += 0.1\nself.gain = 0.5 if self.warmth < 1.0 else 1.0",
    "self.power *= 128\nself.gain = 1.0 if self.power > 0 else -1.0",
]
#: What no capture can follow: the port steps as itself, and `strict` refuses it.
OPEN = {
    "operator.attrgetter('gain')(args)",
    "globals()['GAIN']",
    "getattr(p.grad, 'gain', 1.0)",
    "dispatched(p)",
    "state.get('given', 1.0)",
    *(
        factor
        for factor in FACTORS
        if "str(t)" in factor or "f'{" in factor or "rand" in factor or "time" in factor
    ),
    *EACH[1:5],
    EACH[-3],
    *BEFORE[:5],
    BEFORE[-1],
}
#: What the loop does to the gradients of one step.
GRADIENTS = [
    "pass",
    "params[1].grad = None",
    "params[2].grad = None",
    "model.zero_grad()",
    "params[0].grad is None or params[0].grad.zero_()",
    "params[2].grad.fill_(torch.nan)",
]


def program(factors=(), each=(), before=(), events=()):
    """A program's source, and by the step what its loop does before that."""
    each = [
        "kind = group['kind']",
        *each,
        *(f"u = u * ({factor})" for factor in (*factors, "self.gain")),
    ]
    source = SURROUNDINGS.replace("{before}", textwrap.indent("\n".join(before), " " * 8))
    by_step = collections.defaultdict(list)
    for step, statement in events:
        by_step[step].append(statement)
    return source.replace("{each}", textwrap.indent("\n".join(each), " " * 16)), by_step


def written(seed):
    """A random program. Most keep to what can be captured, where there is more to go wrong."""
    draws = random.Random(seed)

    def some(choices, counts):
        allowed = [choice for choice in choices if choice not in OPEN or draws.random() < 0.25]
        return draws.sample(allowed, min(draws.choice(counts), len(allowed)))

    factors = some(FACTORS, [1, 2, 3])
    events = [
        (step, f"v = {draws.choice([0.25, 0.5, 1.5])}; {FACTORS[factor]}")
        for factor in factors
        for step in draws.sample(range(1, STEPS), draws.choice([0, 1, 1, 2, 5]))
    ]
    events.append((draws.randrange(STEPS), draws.choice(GRADIENTS)))
    return program(factors, some(EACH, [0, 1, 2]), some(BEFORE, [0, 0, 1]), events)


def module_of(name, source, **names):
    module = sys.modules[name] = types.ModuleType(name)
    vars(module).update(names, __file__=f"<{name}>")
    linecache.cache[module.__file__] = 0, None, source.splitlines(True), module.__file__
    exec(compile(source, module.__file__, "exec"), vars(module))
    return module


def run(source, events, backend=None):
    """All that can be seen after each step, and the error that ended the run, if any."""
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    helpers = module_of("written_helpers", HELPERS)
    world = module_of("written", source, START=drawn(0), helpers=helpers, VARIABLE="WRITTEN_GAIN")
    groups, history = [{"params": world.params[:2]}, {"params": world.params[2:]}], []
    world.given, world.groups = [1.0], groups
    try:
        if backend is None:
            world.optimizer = world.Mine(groups, world.args, world.given)
        else:
            world.optimizer = ss.port(world.Mine)(groups, world.args, world.given, backend=backend)
        for step in range(STEPS):
            for param, grad in zip(world.params, drawn(step + 1), strict=True):
                param.grad = grad if param.requires_grad else None
            exec("\n".join(events[step]), vars(world))
            world.optimizer.step()
            history.append(visible(world))
    except Exception as error:
        return history, error
    finally:
        world.os.environ.pop(world.VARIABLE, None)
    return history, None


def visible(world):
    tensors = [*world.params, *world.teacher, world.model.gain, torch.from_numpy(world.array)]
    marks = [(getattr(p, "seen", 0), p.requires_grad, p.grad is None) for p in world.params]
    numbers = [world.CALLS, len(world.seen), world.args.unread, *np.ravel(marks).tolist()]
    return [*(tensor.detach().clone() for tensor in tensors), torch.tensor(numbers)]


def outcome(source, events, backend_name):
    """Says how the port of one program ends. Fails unless it is the original's step or refused."""
    right, failure = run(source, events)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours, error = run(source, events, ss.get_backend(backend_name))
    is_refused = isinstance(error, ss.PortabilityError) and backend_name == "strict"
    if not is_refused:
        if error is not None and type(error) is not type(failure):
            raise error
        assert len(ours) == len(right), f"the original ends with {failure!r}"
    torch.testing.assert_close(ours, right[: len(ours)], rtol=1e-5, atol=1e-6, equal_nan=True)
    is_itself = any("steps as itself" in str(warning.message) for warning in caught)
    return "refused" if is_refused else "itself" if is_itself else "captured"


if __name__ == "__main__":
    seeds = range(*map(int, sys.argv[1:]))
    print(
        collections.Counter(
            (name, outcome(*written(n), name)) for n in seeds for name in ("cpu", "strict")
        )
    )
