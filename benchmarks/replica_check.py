"""What comparing replicas adds to a run on two ranks: `python -m benchmarks.replica_check`.

A step here is only the exchange and the update. With a model's own work the share is smaller.
"""

from __future__ import annotations

import samestep as ss
from benchmarks import shapes
from benchmarks.timing import race
from samestep.engine.gradients.divergence import STEPS_BETWEEN_CHECKS, ReplicaCheck

MODELS = {"ResNet-50": shapes.resnet50(), "500 small tensors": shapes.small_tensors()}


def measure(backend: ss.Backend, model: str) -> dict[str, float]:
    params = shapes.make_parameters(MODELS[model], backend.device)
    optimizer = ss.SGD(params, momentum=0.9, backend=backend, check_replicas=False)
    check = ReplicaCheck(optimizer.step_config)
    groups, options = optimizer.param_groups, optimizer.defaults
    return race({"step": optimizer.step, "check": lambda: check.require_equal(groups, options)}, 15)


def main() -> None:
    for model in MODELS:
        times = ss.launch(measure, "cpu", 2, (model,))[0]
        share = times["check"] / (STEPS_BETWEEN_CHECKS * times["step"])
        print(
            f"{model}: a step {times['step'] * 1e3:.1f} ms, a check {times['check'] * 1e3:.1f} ms, "
            f"{share:.2%} of a run (target 1%)"
        )


if __name__ == "__main__":
    main()
