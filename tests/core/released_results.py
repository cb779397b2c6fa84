"""What the library returns or raises, which users may pickle. A release writes its file once."""

import pickle

from torch import nn

import samestep as ss
from tests.core.released_optimizers import DATA


def results():
    finding = ss.Finding("host-read", "train.py", 3, "It reads.", "Do not.")
    model, memory = nn.Sequential(nn.Linear(2, 3), nn.LayerNorm(3)), ss.DGCSGDMemory(0.5)
    memory.initialize(model.named_parameters())
    return [
        finding,
        ss.PortabilityError([finding]),
        ss.CheckpointError("No file."),
        ss.check(ss.Lion),
        ss.KFAC(model).report(),
        ss.CommMethod.MEM_OPT,
        memory,
    ]


if __name__ == "__main__":
    with open(DATA / f"results-{ss.__version__}.pkl", "xb") as file:
        pickle.dump(results(), file)
