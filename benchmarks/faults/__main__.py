from __future__ import annotations

import argparse

import benchmarks.faults
from benchmarks.faults import cost, jobs, judging
from benchmarks.faults.backends import FAULTS


def planted(names: list[str]) -> list[bool]:
    found = judging.planted(names or list(FAULTS))
    for name, misses in found.items():
        print(f"{name}: {'; '.join(misses) or 'located'}")
    return [not misses for misses in found.values()]


def xla(names: list[str]) -> list[bool]:
    results = []
    for name in names or jobs.QUIRKS:
        row = judging.of_xla(name)
        operation = (row["culprit"] or {}).get("operation") or row["error"]
        results.append(bool(row["tag"]) and row["tag"] in operation)
        print(f"{name}: {row['status']}, {operation}", flush=True)
    return results


def healthy(names: list[str]) -> list[bool]:
    results = []
    for name in names or jobs.HEALTHY:
        (row,) = judging.rows(name, ["xla"], "--steps=8")
        results.append(row["status"] == "agrees")
        details = row["culprit"] or row["error"] or row["findings"] or f"margin {row['margin']:.2g}"
        print(f"{name}: {row['status']}, {details}{', audited' * bool(row['notes'])}", flush=True)
    return results


def main() -> int:
    parts = {"planted": planted, "xla": xla, "healthy": healthy, "cost": cost.main}
    parser = argparse.ArgumentParser(description=benchmarks.faults.__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("names", nargs="*")
    args = parser.parse_args()
    results = parts[args.part](args.names)
    print(f"{sum(results)} of {len(results)} as they should be")
    return not all(results)


raise SystemExit(main())
