"""Does `strict` pass an everyday loop that Cerebras fails? Run it in Cerebras's environment.

    python -m benchmarks.everyday [NAME ...] [--only strict]

Each pattern runs on `strict` and `cerebras:cpu`, whose numbers are compared with `cpu`'s, on
`cerebras:validate`, and on the offline tracer with all its steps and the vendor's input checks.
"""

from __future__ import annotations

import argparse
import sys
from collections import Counter
from functools import partial

from benchmarks.patterns import PATTERNS
from benchmarks.patterns.judging import Outcome, is_sound, outcome
from samestep.backends.registry import create_backend
from samestep.processes.child import forked

JUDGES = ("strict", "cerebras:cpu", "cerebras:validate", "all steps")
TOLERANCE = 2e-5


def judged(judge: str, names: list[str]) -> dict[str, Outcome]:
    """For a process of its own, since Cerebras allows one backend in each."""
    computes = judge in JUDGES[:2]
    expected = {name: outcome(create_backend("cpu"), name) for name in names if computes}
    if judge == "strict":
        found = {name: outcome(create_backend(judge), name) for name in names}
    else:
        backend = create_backend("cerebras:validate" if judge == "all steps" else judge)
        if judge == "all steps":
            from benchmarks.patterns.cluster import several_steps

            several_steps(backend)
        found = {name: forked(partial(outcome, backend, name, computes)) for name in names}
    for name in (name for name in expected if found[name].verdict == "passes"):
        pairs = zip(found[name].detail, expected[name].detail, strict=True)
        if (gap := max((abs(one - other) for one, other in pairs), default=0)) > TOLERANCE:
            found[name] = Outcome("differs", gap)
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PATTERNS))
    parser.add_argument("--only", nargs="+", choices=JUDGES, default=JUDGES)
    args = parser.parse_args()
    import torch._dynamo  # noqa: F401  (once, before the forks)

    results = {judge: forked(partial(judged, judge, args.names)) for judge in args.only}
    totals: dict[str, Counter[str]] = {judge: Counter() for judge in args.only}
    missed = []
    for name in args.names:
        found = {judge: results[judge][name] for judge in args.only}
        for judge, (verdict, detail) in found.items():
            totals[judge][verdict] += 1
            if verdict not in ("passes", "refused") or (verdict == "refused" and is_sound(name)):
                print(f"    {judge}: {detail}")
        print(f"{name}: " + ", ".join(f"{j} {o.verdict}" for j, o in found.items()), flush=True)
        verdicts = {verdict for verdict, _ in found.values()}
        if "strict" in found and found["strict"].verdict == "passes" and verdicts != {"passes"}:
            missed.append(name)
    for judge, counts in totals.items():
        print(f"{judge}: " + ", ".join(f"{count} {verdict}" for verdict, count in counts.items()))
    print(
        f"Of {len(args.names)} patterns, strict passes {len(missed)} that Cerebras fails {missed}"
    )
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
