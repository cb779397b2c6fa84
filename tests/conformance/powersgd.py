"""Runs a command with the example's PowerSGD registered, as if its package were installed."""

from tests.support import ROOT, importing_from, samestep_json


def with_powersgd(folder, *arguments):
    metadata = folder / "example-1.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: example\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text(
        "[samestep.optimizers]\npowersgd=powersgd:PowerSGD\n"
    )
    env = importing_from(folder, ROOT / "examples" / "third_party")
    return samestep_json(*arguments, "--optimizer", "powersgd", env=env)


def assert_powersgd_conforms(folder, backend, ranks, *checks):
    """Nothing fails, and `checks` pass against its reference, with no skip."""
    results = with_powersgd(folder, "conform", "--backend", backend, "--ranks", ranks)
    assert {results["matrix"]["powersgd"][check] for check in checks} == {"pass"}
