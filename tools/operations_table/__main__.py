"""Generates samestep/quirks/operations.tsv, or audits it with fresh samples.

    python -m tools.operations_table                     # needs `make envs`
    python -m tools.operations_table --again 'sort' examples
    python -m tools.operations_table --audit --seeds 2

The vendors' answers are kept in `--folder`, so a second call asks only what `--again` names.
"""

from __future__ import annotations

import argparse
import fnmatch
import os
import pickle
import subprocess
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from samestep.quirks.findings import VENDORS
from tools.operations_table import asking
from tools.operations_table.blaming import rows_from
from tools.operations_table.probes import EXAMPLES
from tools.operations_table.replaying import Replay, replay

ROOT = Path(__file__).resolve().parents[2]
TABLE = ROOT / "samestep" / "quirks" / "operations.tsv"
ENVIRONMENTS = ("main", *VENDORS)  # each torch makes a function of other operators
_RESTARTS = 50


def ask(vendor: str, folder: Path, seed: int, common: bool) -> None:
    backend = asking.start(vendor)  # first, since `op_db` starts autograd
    from samestep.compat_tests.operations.samples import common_operators, operators

    names = sorted(common_operators() & set(operators())) if common else [EXAMPLES, *operators()]
    asking.ask_all(backend, names, seed, folder / vendor)
    os._exit(0)  # a vendor can crash as it shuts down


def replay_all(environment: str, folder: Path) -> None:
    for vendor in VENDORS:
        for path in sorted((folder / vendor).glob("*.answers")):
            if not (target := path.with_suffix(f".{environment}")).exists():
                replays = (replay(vendor, answer) for answer in asking.stored(path))
                target.write_bytes(pickle.dumps(list(filter(None, replays))))


def replays_of(vendor: str, folder: Path, environments: tuple[str, ...]) -> list[Replay]:
    paths = (path for name in environments for path in sorted((folder / vendor).glob(f"*.{name}")))
    return [replay for path in paths for replay in pickle.loads(path.read_bytes())]


def write_table(folders: list[Path]) -> None:
    rows = [
        (operator, vendor, verdict, ", ".join(sorted(features)))
        for vendor in VENDORS
        for operator, verdict, features in rows_from(
            [r for folder in folders for r in replays_of(vendor, folder, ENVIRONMENTS)]
        )
    ]
    lines = [("operator", "vendor", "verdict", "features"), *sorted(rows)]
    TABLE.write_text("".join("\t".join(line).rstrip() + "\n" for line in lines))


def audit(folder: Path) -> int:
    """Print what `strict` says of each probe. Gives the number of false passes."""
    false_passes = []
    for vendor in VENDORS:
        replays = replays_of(vendor, folder, ("main",))
        for works in (True, False):
            said = Counter(replay.says for replay in replays if (replay.verdict == "ok") == works)
            print(f"{vendor}, {'working' if works else 'faulty'}: {dict(sorted(said.items()))}")
        false_passes += [(vendor, r) for r in replays if r.verdict != "ok" and r.says == "passed"]
    for vendor, found in false_passes:
        print(f"false pass, {found.verdict} on {vendor}: {found.about}")
    return len(false_passes)


def _in(environment: str, *arguments: object) -> bool:
    python = ROOT / ".envs" / environment / "bin" / "python"
    variables = os.environ | {"PJRT_DEVICE": "CPU", "PYTHONPATH": str(ROOT)}
    with tempfile.TemporaryDirectory() as scratch:  # where a vendor leaves its dumps
        command = [str(python), "-m", str(__package__), *map(str, arguments)]
        variables["TMPDIR"] = scratch
        return not subprocess.run(command, cwd=scratch, env=variables, check=False).returncode


def gather(args: argparse.Namespace, seed: int) -> None:
    """Have the vendors answer one seed's probes, and each torch replay them."""
    common = "--folder", args.folder.resolve(), "--seeds", seed, *["--common"] * args.common
    for vendor in VENDORS:
        (folder := args.folder / str(seed) / vendor).mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():
            is_stale = args.audit and path.suffix == ".main"  # the table may have changed
            if is_stale or any(fnmatch.fnmatch(path.stem, glob) for glob in args.again):
                path.unlink()
        if not any(_in(vendor, *common, "--ask", vendor) for _ in range(_RESTARTS)):
            raise SystemExit(f"{vendor} crashed {_RESTARTS} times. Run `samestep backends`.")
    for environment in ("main",) if args.audit else ENVIRONMENTS:
        if not _in(environment, *common, "--replay", environment):
            raise SystemExit(2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--folder", type=Path, default=ROOT / ".envs" / "operations")
    parser.add_argument("--again", nargs="+", default=[], metavar="GLOB")
    parser.add_argument("--audit", action="store_true", help="judge the table, and leave it")
    parser.add_argument("--common", action="store_true", help="audit only what models use")
    parser.add_argument("--ask", choices=VENDORS, help=argparse.SUPPRESS)
    parser.add_argument("--replay", choices=ENVIRONMENTS, help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    folders = [args.folder.resolve() / str(seed) for seed in args.seeds]
    if args.ask:
        ask(args.ask, folders[0], args.seeds[0], args.common)
    if args.replay:
        replay_all(args.replay, folders[0])
        return 0
    for seed in args.seeds:
        gather(args, seed)
    if args.audit:
        return int(sum(map(audit, folders)) > 0)
    write_table(folders)
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
