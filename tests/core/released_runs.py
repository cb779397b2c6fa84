"""The runs in `data/runs-VERSION-BACKEND-RANKS.xz`, as checkpoints and as pickles.

A release writes a file for each backend and number of ranks, once and on the oldest torch that
the backend has: `python -m tests.core.released_runs BACKEND RANKS`. It is a compressed pickle of
a folder's files, since their random states repeat.
"""

import atexit
import contextlib
import io
import lzma
import pickle
import random
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import samestep as ss
from tests.core.released_optimizers import DATA, Restless
from tests.support import assert_agree, assert_identical, random_tensors, samestep

_NAMES = Path(__file__).with_name("pickled_names.txt")
PICKLED_NAMES = _NAMES.read_text().split()
ROWS = torch.arange(20.0)  # in batches of four, so a pass is five
MORE = 7  # the batches that follow a checkpoint, which reach into another pass


def _archive_name(version, backend, ranks):
    return f"runs-{version}-{backend.replace(':', '_')}-{ranks}.xz"


@cache
def _unpacked(archive):
    folder = Path(tempfile.mkdtemp(prefix=archive.stem))
    atexit.register(shutil.rmtree, folder)
    for name, content in pickle.loads(lzma.decompress(archive.read_bytes())).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    return folder


def folders(backend, ranks, run="."):
    """What each release that has `run` wrote on that many ranks of `backend`."""
    archives = sorted(DATA.glob(_archive_name("*", backend, ranks)))
    found = [folder for folder in map(_unpacked, archives) if (folder / run).exists()]
    assert found
    return found


def _stored(folder, backend):
    return pickle.loads((folder / f"rank-{backend.rank}.pkl").read_bytes())


def new_model(middle):
    model = nn.Sequential(nn.Linear(3, 4, bias=False), middle, nn.Tanh(), nn.Linear(4, 2))
    values = random_tensors(0, {name: param.shape for name, param in model.named_parameters()})
    model.load_state_dict(values, strict=False)
    return model


def _inputs(rows):
    return (rows[:, None] * torch.tensor([0.3, 1.0, 1.7])).sin()


def _weights(model):
    return {name: value.detach().cpu().clone() for name, value in model.state_dict().items()}


# Checkpoints


class Stream(IterableDataset):
    """Shuffles as it goes, by a generator of its own."""

    def __init__(self):
        self.generator = random.Random(5)

    def __iter__(self):
        left = ROWS.tolist()
        while left:
            yield (torch.tensor(left.pop(int(self.generator.random() * len(left)))),)


class Augmented(TensorDataset):
    def __init__(self):
        super().__init__(ROWS)
        self.generator = np.random.RandomState(6)

    def __getitem__(self, index):
        return (ROWS[index] + self.generator.rand() / 4 + torch.rand(()) / 4,)


def _shuffled(rows=ROWS, **options):
    return partial(DataLoader, TensorDataset(rows), batch_size=4, shuffle=True, **options)


def _by_numpy():
    for indices in np.random.permutation(len(ROWS)).reshape(-1, 4):
        yield (ROWS[indices],)


def _seeded(seed):
    return torch.Generator().manual_seed(seed)


def _ported(model, backend, **common):
    optimizer = ss.port(torch.optim.NAdam)(model.named_parameters(), backend=backend, **common)
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20)
    return {"optimizer": optimizer, "scheduler": ss.port_scheduler(scheduler, 20)}


def _averaged(model, backend):
    return _ported(model, backend) | {"ema": ss.EMA(model, 0.5)}


def _ours(cls, model, backend, **options):
    return {"optimizer": cls(model.named_parameters(), 0.05, backend=backend, **options)}


def _preconditioned(model, backend):
    kfac = ss.KFAC(model, lr=0.05, damping=0.1, inv_update_freq=2, backend=backend)
    return _ours(ss.SGD, model, backend, momentum=0.5) | {"kfac": kfac}


class Run(NamedTuple):
    saved_after: int
    loader: Callable = lambda rank: _shuffled()
    objects: Callable = partial(_ours, ss.SGD)
    ranks: tuple = (1, 2)
    sharded: bool = False
    dropout: float = 0.0


#: A run that a release has stored stays as it is. Add others.
RUNS = {
    "mid-pass": Run(2),
    "later-pass": Run(12),
    "end-of-pass": Run(5),
    "own-generator": Run(7, lambda rank: _shuffled(generator=_seeded(3))()),
    "factorys-generator": Run(7, lambda rank: _shuffled(generator=_seeded(4))),
    "worker": Run(7, lambda rank: _shuffled(num_workers=1), ranks=(1,)),
    "augmented": Run(7, lambda rank: DataLoader(Augmented(), 4, shuffle=True), ranks=(1,)),
    "iterable": Run(7, lambda rank: DataLoader(Stream(), 4)),
    "generator-function": Run(7, lambda rank: _by_numpy),
    "own-shards": Run(4, lambda rank: _shuffled(ROWS[rank::2]), ranks=(2,), sharded=True),
    "portable": Run(7, objects=_averaged, dropout=0.25),
    "users-port": Run(3, objects=partial(_ours, ss.port(Restless))),
    "sharded-port": Run(3, objects=partial(_ported, shard_state=True), ranks=(2,)),
    "residuals": Run(3, objects=partial(_ours, ss.DGCSGD, compress_ratio=0.25), ranks=(2,)),
    "kfac": Run(3, objects=_preconditioned),
}


def runs_on(ranks):
    return [name for name, run in RUNS.items() if ranks in run.ranks]


@contextlib.contextmanager
def _started(backend, run, seed):
    backend.seed(seed + backend.rank, portable=bool(run.dropout))
    try:
        model = backend.prepare(new_model(nn.Dropout(run.dropout)))
        steps = run.saved_after + MORE
        batches = backend.batches(run.loader(backend.rank), steps, sharded=run.sharded)
        yield {"model": model, "batches": batches, **run.objects(model, backend)}
    finally:
        backend.seed(0)  # other tests use this backend


def _step_of(backend, objects):
    @backend.step
    def step(inputs):
        objects["model"](inputs).square().mean().backward()
        for name in ("kfac", "optimizer", "scheduler"):
            if name in objects:
                objects[name].step()
        objects["optimizer"].zero_grad()
        if "ema" in objects:
            objects["ema"].update()

    return step


def _outcome(objects):
    outcome = {"weights": _weights(objects["model"])}
    if "ema" in objects:
        with objects["ema"].applied():
            outcome["averages"] = _weights(objects["model"])
    if "scheduler" in objects:
        scheduler = objects["scheduler"]
        outcome["schedule"] = [scheduler.last_epoch, *scheduler.get_last_lr()]
    return outcome


def _train(backend, objects, batches):
    """This rank's rows, and what the loop draws for itself."""
    step, seen = _step_of(backend, objects), {"rows": [], "draws": []}
    for (rows,) in batches:
        step(_inputs(rows))
        if objects["model"][1].p:
            torch.randint(2**62, ())  # 0.2.0 drew this for each mask, which moved later shuffles
        seen["rows"].append(rows.clone())
        seen["draws"].append(torch.rand(()))
    return seen


def _write_checkpoint(backend, path, run):
    with _started(backend, run, seed=1) as objects:
        batches = objects["batches"]
        _train(backend, objects, (next(batches) for _ in range(run.saved_after)))
        ss.save(path, **objects, backend=backend)
        stored = {"then": _outcome(objects), "position": batches.state_dict()}
        return stored | {"seen": _train(backend, objects, batches), "later": _outcome(objects)}


def check_checkpoint(backend, folder, name):
    """On the ranks that wrote it, all goes on as in the release's unbroken run."""
    stored = _stored(folder, backend)[name]
    with _started(backend, RUNS[name], seed=50) as objects:
        ss.load(folder / name, **objects, backend=backend)
        assert objects["batches"].done == RUNS[name].saved_after
        assert_identical(_outcome(objects), stored["then"])
        assert_identical(_train(backend, objects, objects["batches"]), stored["seen"])
        assert_agree(_outcome(objects), stored["later"])


def check_position(backend, folder, name):
    """The same for the position's own `state_dict()`."""
    stored = _stored(folder, backend)[name]
    with _started(backend, RUNS[name], seed=50) as objects:
        objects["batches"].load_state_dict(stored["position"])
        assert_identical(_train(backend, objects, objects["batches"]), stored["seen"])


def check_checkpoint_on_other_ranks(backend, folder, name):
    """For a run that does not depend on their number."""
    stored = pickle.loads((folder / "rank-0.pkl").read_bytes())[name]
    with _started(backend, RUNS[name], seed=50) as objects:
        ss.load(folder / name, **objects, backend=backend)
        _train(backend, objects, objects["batches"])
        assert_agree(_outcome(objects), stored["later"])


# Pickles


def _train_on_fixed_rows(objects, steps):
    backend = objects["backend"]
    step = _step_of(backend, objects)
    for (inputs,) in backend.batches([(_inputs(ROWS[n : n + 8]),) for n in steps]):
        step(inputs)


def _around(model, backend):
    model = backend.prepare(model, sync_batch_norm=True)
    objects = _ours(ss.AdamW, model, backend) | {"ema": ss.EMA(model, 0.5)}
    scheduler = torch.optim.lr_scheduler.StepLR(objects["optimizer"], 2, 0.5)
    scheduler = ss.port_scheduler(scheduler, 10)
    return objects | {"backend": backend, "model": model, "scheduler": scheduler}


def in_mid_run(backend):
    """A prepared model with synchronized batch norm, and all that trains it."""
    objects = _around(new_model(nn.BatchNorm1d(4)), backend)
    _train_on_fixed_rows(objects, range(3))
    return objects


def _can_be_pickled(backend):
    return not backend.name.startswith("cerebras")


def _write_pickles(backend):
    objects = in_mid_run(backend)
    stored = {"model": pickle.dumps(objects["model"]), "then": _outcome(objects)}
    if _can_be_pickled(backend):
        stored["objects"] = pickle.dumps(objects)
    _train_on_fixed_rows(objects, range(3, 6))
    stored["later"] = _outcome(objects)
    anew = _around(pickle.loads(stored["model"]), backend)
    _train_on_fixed_rows(anew, range(3, 6))
    return stored | {"trained anew": _outcome(anew)}


def check_pickled_model(backend, folder):
    """It can be prepared again, and trained by a new optimizer."""
    stored = _stored(folder, backend)["pickles"]
    model = pickle.loads(stored["model"])
    assert_identical(_weights(model), stored["then"]["weights"])
    objects = _around(model, backend)
    _train_on_fixed_rows(objects, range(3, 6))
    assert_agree(_outcome(objects), stored["trained anew"])


def check_pickled_run(backend, folder):
    """The backend, the model, the optimizer, the scheduler and the EMA go on together."""
    stored = _stored(folder, backend)["pickles"]
    objects = pickle.loads(stored["objects"])
    assert_identical(_outcome(objects), stored["then"])
    _train_on_fixed_rows(objects, range(3, 6))
    assert_agree(_outcome(objects), stored["later"])
    check_attributes(pickle.loads(stored["objects"]), in_mid_run(backend))


def names_in(obj):
    """The classes and functions of ours that a pickle of `obj` names."""
    names = set()

    class Listing(pickle.Unpickler):
        def find_class(self, module, name):
            names.add(f"{module}:{name}")
            return super().find_class(module, name)

    Listing(io.BytesIO(pickle.dumps(obj))).load()
    return {name for name in names if name.startswith("samestep")}


def _instances_in(obj):
    found = []

    class Listing(pickle.Pickler):
        def persistent_id(self, part):
            if type(part).__module__.startswith("samestep") and hasattr(part, "__dict__"):
                found.append(part)

    Listing(io.BytesIO()).dump(obj)
    return found


def check_attributes(released, today):
    """An attribute that came after the release may be read only on a path that no test takes."""
    names = {type(part): vars(part) for part in _instances_in(pickle.loads(pickle.dumps(today)))}
    missing = {
        f"{type(part).__name__}.{name}"
        for part in _instances_in(released)
        for name in names.get(type(part), ())
        if not hasattr(part, name) and name != "_opt_called"  # which torch's schedulers set
    }
    assert not missing, f"Give these a default in their class, or an upgrade: {missing}"


def check_names(obj):
    new = names_in(obj) - set(PICKLED_NAMES)
    assert not new, f"Once released, these must open for good. If so meant, add to {_NAMES}: {new}"


def check_names_in_a_run(backend):
    objects = in_mid_run(backend)
    check_names(objects if _can_be_pickled(backend) else objects["model"])


# Writing


def _write_on_rank(backend, folder):
    stored = {"pickles": _write_pickles(backend)}
    for name in runs_on(backend.world_size) if backend.name == "cpu" else ():
        stored[name] = _write_checkpoint(backend, folder / name, RUNS[name])
    (folder / f"rank-{backend.rank}.pkl").write_bytes(pickle.dumps(stored))


def write(backend, ranks):
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        ss.launch(_write_on_rank, backend, ranks, [folder])
        paths = filter(Path.is_file, sorted(folder.rglob("*")))
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}
        with lzma.open(DATA / _archive_name(ss.__version__, backend, ranks), "xb") as archive:
            pickle.dump(files, archive)
        if (backend, ranks) == ("cpu", 1):
            source = folder / "model.safetensors"
            save_file(new_model(nn.Identity()).state_dict(), source)
            samestep("convert", source, DATA / f"converted-{ss.__version__}.pt")


if __name__ == "__main__":
    from tests.core import released_runs  # so that ranks can import what they are to run

    released_runs.write(sys.argv[1], int(sys.argv[2]))
