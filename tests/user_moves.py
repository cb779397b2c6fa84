"""Does whatever a user may do between steps, to one of torch's optimizers and to ours alike."""

import copy
import io
import pickle
import random
import warnings

import torch
from torch import nn

import samestep as ss

SHAPES = [(3, 3), (2, 3), (4,), (), (2, 2, 2, 2), (1,), (130, 130)]
# Values for each option. Those that bring a slot start out on, as torch cannot add it later.
OPTIONS = {
    "SGD": {"momentum": [0.9, 0.5, 0], "dampening": [0.3, 0], "weight_decay": [0.1, 0]},
    "Adam": {"amsgrad": [True, False], "betas": [(0.8, 0.9), (0.5, 0.99)], "eps": [1e-3, 0.1]},
    "AdamW": {"weight_decay": [0.1, 0], "eps": [1e-3, 0.1]},
    "RMSprop": {"momentum": [0.5, 0], "centered": [True, False], "eps": [0.1], "alpha": [0.9, 0.7]},
    "Adagrad": {"lr_decay": [0.1, 0], "weight_decay": [0, 0.1], "eps": [0.1]},
}
MOVES = []


def move(weight):
    def register(function):
        MOVES.extend([function] * weight)
        return function

    return register


class Side:
    """One optimizer. Both sides draw the same choices, and so make the same moves."""

    def __init__(self, library, name, seed, folder, options, **keywords):
        self.name, self.choices, self.folder = name, options, folder
        self.random, self.draws = random.Random(seed), torch.Generator().manual_seed(seed)
        self.build = lambda groups: getattr(library, name)(groups, **first, **keywords)
        first = {"lr": 0.05} | {key: values[0] for key, values in options.items()}
        self.optimizer = self.build([{"params": self.new_params()} for _ in range(2)])
        self.parked = []  # groups that have been taken out

    @property
    def groups(self):
        return self.optimizer.param_groups

    @property
    def params(self):
        return [param for group in self.groups for param in group["params"]]

    def values(self, like):
        return torch.randn(like.shape, generator=self.draws).to(like.dtype)

    def new_params(self):
        shapes = self.random.choices(SHAPES, [9] * 6 + [1], k=self.random.randint(1, 3))
        values = [self.values(torch.empty(shape).double()) for shape in shapes]
        return [nn.Parameter(value, requires_grad=self.random.random() < 0.75) for value in values]

    def any_param(self):
        return self.random.choice(self.params)

    def any_slot(self):
        """A slot that torch has by now, and so ours too."""
        state = self.optimizer.state[self.any_param()]
        names = ["momentum_buffer", "exp_avg", "square_avg", "sum"]
        return state, [name for name in names if state.get(name) is not None]


def play(name, seed, folder, fused, options=None):
    """Raise unless ours keeps torch's weights. Returns the number of steps that were compared."""
    options = options or OPTIONS[name]
    theirs = Side(torch.optim, name, seed, folder / "theirs", options)
    ours = Side(ss, name, seed, folder / "ours", options, fused=fused)
    script, history = random.Random(seed), []
    for function in script.choices(MOVES, k=25):
        history.append(function.__name__)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            theirs.made = {}
            try:
                function(theirs)
            except (KeyError, RuntimeError):
                if function is not step:
                    raise
                history.pop()
                break  # torch itself cannot go on from here
            ours.made = theirs.made
            function(ours)
        torch.testing.assert_close(
            ours.params,
            theirs.params,
            rtol=1e-9,
            atol=1e-10,
            msg=f"{name} {seed} {history}\n{{}}".format,
        )
    return history.count("step")


@move(16)
def step(side):
    for param in side.params:
        used = param.requires_grad and side.random.random() < 0.85
        param.grad = side.values(param) if used else None
    with torch.inference_mode(
        side.random.random() < 0.1 and isinstance(side.optimizer, ss.Optimizer)
    ):
        side.optimizer.step()


# Groups


@move(5)
def change_an_option(side):
    choices = side.choices | {"lr": [0.05, 0.01, 0]}
    name = side.random.choice(sorted(choices))
    side.random.choice(side.groups)[name] = side.random.choice(choices[name])


@move(1)
def add_a_group(side):
    if side.name != "Adagrad":  # torch's makes state only in its constructor
        side.optimizer.add_param_group({"params": side.new_params(), "lr": 0.02})


@move(1)
def reorder_the_groups(side):
    side.optimizer.param_groups = [dict(group) for group in reversed(side.groups)]


@move(1)
def reorder_a_group(side):
    side.random.choice(side.groups)["params"].reverse()


@move(1)
def take_a_group_out(side):
    if len(side.groups) > 1 and all(group["params"] for group in side.groups):
        side.parked.append(side.groups.pop(0))


@move(2)
def put_a_group_back(side):
    if side.parked:
        side.groups.append(side.parked.pop())
        if side.name == "Adagrad" and isinstance(side.optimizer, ss.Optimizer):
            side.optimizer.preinitialize()  # state that was never used is gone until the next step


@move(1)
def move_a_parameter_to_the_next_group(side):
    if len(side.groups) > 1 and len(side.groups[0]["params"]) > 1:
        side.groups[1]["params"].insert(0, side.groups[0]["params"].pop())


@move(1)
def replace_a_parameter_and_keep_its_state(side):
    params, state = side.random.choice(side.groups)["params"], side.optimizer.state
    old, params[0] = params[0], nn.Parameter(side.values(params[0]))
    state[params[0]] = state.pop(old, {})


@move(1)
def append_a_parameter(side):
    if side.name != "Adagrad":
        side.random.choice(side.groups)["params"] += side.new_params()


# Parameters


@move(1)
def freeze_or_unfreeze(side):
    param = side.any_param()
    param.requires_grad_(not param.requires_grad)


@move(1)
def overwrite_a_weight(side):
    param = side.any_param()
    param.data.copy_(side.values(param))


@move(1)
def give_a_weight_new_memory(side):
    param = side.any_param()
    param.data = side.values(param)


@move(1)
def transpose_a_weight(side):
    if (param := side.any_param()).ndim >= 2 and param.shape[0] == param.shape[-1]:
        param.data = param.data.transpose(0, -1)


@move(1)
def share_memory_within_a_group(side):
    first, *others = side.random.choice(side.groups)["params"]
    for other in others:
        if other.shape == first.shape:
            other.data = first.data


@move(1)
def grow_a_weight_and_its_state(side):
    if (param := side.any_param()).ndim:
        for tensor in (param, *side.optimizer.state[param].values()):
            if isinstance(tensor, torch.Tensor) and tensor.ndim:
                tensor.data = torch.cat([tensor.data, tensor.data[:1]])


# State


def edit_a_slot(side, edit):
    state, names = side.any_slot()
    for name in side.made.setdefault("slots", names):
        edit(state, name)


@move(1)
def add_to_a_slot(side):
    edit_a_slot(side, lambda state, name: state[name].add_(0.5))


@move(1)
def replace_a_slot(side):
    edit_a_slot(side, lambda state, name: state.update({name: state[name] * 2}))


@move(1)
def give_a_slot_new_memory(side):
    edit_a_slot(side, lambda state, name: setattr(state[name], "data", state[name] * 3))


@move(1)
def set_a_count(side):
    state, names = side.any_slot()
    if side.made.setdefault("slots", names) and side.name != "SGD":
        state["step"] = torch.tensor(7.0)


@move(1)
def keep_something_in_the_state(side):
    state, names = side.any_slot()
    if side.made.setdefault("slots", names):
        state["slow"] = torch.ones(5)


@move(2)
def forget_state(side):
    state, param, how = side.optimizer.state, side.any_param(), side.random.randrange(5)
    if side.name == "Adagrad":
        return
    if how == 0:
        state.clear()
    elif how == 1:
        side.optimizer.state = type(state)(dict)
    elif how == 2:
        state[param].clear()
    elif how == 3:
        state.pop(param, None)
    elif side.name == "SGD":
        state[param]["momentum_buffer"] = None


# Saving and copying


def drop_departed(side):
    """torch cannot save beside the state of parameters that have left."""
    side.parked.clear()
    if not isinstance(side.optimizer, ss.Optimizer):
        for param in side.optimizer.state.keys() - set(side.params):
            del side.optimizer.state[param]


def rebuilt(side):
    return side.build([{"params": list(group["params"])} for group in side.groups])


@move(2)
def reload_a_state_dict(side):
    drop_departed(side)
    torch.save(side.optimizer.state_dict(), file := io.BytesIO())
    if side.random.random() < 0.5:
        side.optimizer = rebuilt(side)
    side.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))


@move(1)
def look_at_the_state_dict(side):
    if isinstance(side.optimizer, ss.Optimizer):
        side.optimizer.state_dict()


@move(1)
def resume_from_a_checkpoint(side):
    drop_departed(side)
    if isinstance(side.optimizer, ss.Optimizer):
        ss.save(side.folder, optimizer=side.optimizer)
        side.optimizer = rebuilt(side)
        ss.load(side.folder, optimizer=side.optimizer)


@move(1)
def deep_copy(side):
    side.optimizer, side.parked = copy.deepcopy((side.optimizer, side.parked))


@move(1)
def pickle_and_unpickle(side):
    side.optimizer, side.parked = pickle.loads(pickle.dumps((side.optimizer, side.parked)))
