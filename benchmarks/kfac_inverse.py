"""The error of K-FAC's two float32 inverses, by conditioning: `python -m benchmarks.kfac_inverse`.

Each figure is the worst ‖X − X*‖/‖X*‖ over three sides and three spectra, with X* from float64.
"""

from __future__ import annotations

import torch

from benchmarks.sizes import sized
from samestep.optimizers.kfac.methods import Inverse
from tests.kfac.reference import SPECTRA, conditioned

SIDES = sized((33, 200, 513), (9,))


def main() -> None:
    print("| Condition number | Matmuls only | `inv_ex` |")
    for exponent in range(2, 8):
        matrices = [conditioned(n, 10**exponent, s) for n in SIDES for s in SPECTRA]
        cells = []
        for method in (Inverse(matmuls_only=True), Inverse(matmuls_only=False)):
            errors = []
            for matrix in matrices:
                exact = torch.linalg.inv(matrix.double())
                inverse = method.decompose(matrix, torch.zeros(()))["inverse"]
                errors.append((inverse - exact).norm() / exact.norm())
            found = torch.stack(errors)
            refused = int(found.isnan().sum())
            cells.append(
                f"{found.nan_to_num(0).max():.0e}" + f", {refused} refused" * bool(refused)
            )
        print(f"| 1e{exponent} |", " | ".join(cells), "|")


if __name__ == "__main__":
    main()
