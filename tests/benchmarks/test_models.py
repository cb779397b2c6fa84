"""The support table of the models benchmark says what its verdicts do."""

from benchmarks import families, models


def verdicts(names, exceptions):
    keys = (
        (n, b, e) for n in names for b in models.ENVIRONMENTS for e in models.environments(n, b)
    )
    return dict.fromkeys(keys, models.OK) | exceptions


def test_a_family_works_only_if_it_does_on_every_backend_and_version():
    names = ["gpt2", "bert", "falcon", "flux", "llama:eager", "lora", "t5"]
    exceptions = {
        ("bert", "xla", "xla-models"): "slow: a false pass",
        ("t5", "cerebras:validate", "cerebras-models"): "refused: in an older library",
        ("t5", "strict", "cerebras-models"): "refused: there too",
        ("falcon", "cerebras:cpu", "cerebras-models"): "absent: on one version",
        ("flux", "strict", "xla-models"): "refused: rightly",
        ("flux", "cerebras:validate", "cerebras-models"): "refused: float64",
        ("lora", "cerebras:cpu", "cerebras-models"): "absent: on its only version",
    }
    table = models.report(verdicts(names, exceptions), names)
    assert table.startswith("2 of 6 families work everywhere. `strict` wrongly passes 1.")
    assert "| transformers | falcon, gpt2, llama:eager |" in table
    assert "| bert | ok / ok | ok / slow | ok / ok | ok / ok |" in table


def test_the_evidence_has_every_family():
    table = models.EVIDENCE.read_text().split(models.MARK)[1]
    assert set(families.FAMILIES) <= set(table.replace(",", " ").split())
