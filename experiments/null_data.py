"""How often a test rejects, and an interval covers, where there is nothing to find.

python -m experiments.null_data [SETS]
"""

import sys
import tempfile

import numpy as np

import sae_jax

KINDS = {
    "60 rows": (60, 1),
    "1,000 rows": (1000, 1),
    "20 groups of 30": (20, 30),
    "150 groups of 6": (150, 6),
}


def first_row(study: str, data: dict[str, np.ndarray], **settings: object) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out:
        return sae_jax.run(study, data, out=out, baseline=False, report=False, **settings).results[
            0
        ]


def outcomes(rng: np.random.Generator, count: int, size: int) -> list[bool]:
    """A group's rows are nearly alike, and share a label that a coin decided."""
    groups = np.arange(count).repeat(size)
    x, y = rng.normal(size=(2, count, 6))[:, groups] + 0.3 * rng.normal(size=(2, len(groups), 6))
    named = {"groups": groups} if size > 1 else {}
    views = first_row("correlate", {"x": x, "y": y, **named}, method="cca", components=3)
    labels = rng.integers(2, size=count)[groups]
    classes = first_row("classify", {"x": x, "y": labels, **named}, method="linear")
    return [
        views["significant_components"] > 0,
        views["test_correlation_low"] <= 0 <= views["test_correlation_high"],
        classes["test_accuracy_low"] <= 0.5 <= classes["test_accuracy_high"],
    ]


def main(sets: int) -> None:
    print("| Data | A component is significant | Correlation covers 0 | Accuracy covers 50% |")
    for seed, (name, shape) in enumerate(KINDS.items()):
        rng = np.random.default_rng(seed)
        shares = np.mean([outcomes(rng, *shape) for _ in range(sets)], axis=0)
        print(f"| {name} |", *(f"{share:.1%} |" for share in shares), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 200)
