"""Find and mark planted one-view directions: python -m experiments.learn.crosscoders [KIND...]."""

import csv
import sys
import tempfile
import time
from typing import NamedTuple

import numpy as np

import sae_jax

LEARNERS = ("topk_ae", "batch_topk_ae", "jumprelu_ae")
_ROOM = 1.25
"""Units for each planted direction."""
_FOUND = 0.9
"""A planted direction is found if a unit has this cosine with it."""


class Kind(NamedTuple):
    widths: tuple[int, ...]
    shared: int
    own: int
    """Directions that each view has alone."""
    rows: int
    active: int
    power: float
    """The direction of rank r fires in proportion to r to the minus this."""
    noise: float
    drift: float | None = None
    """How far a shared direction differs between views. None gives each view unrelated ones."""


KINDS = {
    "fine-tune": Kind((64, 64), 192, 32, 60_000, 6, 0.4, 0.02, 0.3),
    "two models": Kind((48, 96), 192, 32, 60_000, 6, 0.4, 0.02),
    "three layers": Kind((40, 64, 96), 160, 32, 80_000, 8, 0.6, 0.03),
    "noisy": Kind((96, 96), 384, 64, 100_000, 10, 0.7, 0.08, 0.6),
}


def generate(kind: Kind) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """The directions with their views side by side, each one's only view or "", and the views."""
    rng, names = np.random.default_rng(3), [*"abcdef"[: len(kind.widths)]]
    owners = rng.permutation(np.array([""] * kind.shared + names * kind.own))
    common, parts = rng.normal(size=(len(owners), kind.widths[0])), []
    for name, width in zip(names, kind.widths, strict=True):
        part = rng.normal(size=(len(owners), width))
        part = part if kind.drift is None else common + kind.drift * part
        part /= np.linalg.norm(part, axis=1, keepdims=True)
        parts.append(np.float32(part * np.isin(owners, ["", name])[:, None]))
    shares = np.arange(1, len(owners) + 1) ** -kind.power
    fires = rng.random((kind.rows, len(owners)), "f4") < kind.active * shares / shares.sum()
    codes = fires * np.float32(rng.lognormal(0, 0.3, fires.shape))
    views = [codes @ part for part in parts]
    views = [x + kind.noise * rng.standard_normal(x.shape, "f4") for x in views]
    return np.hstack(parts), owners, dict(zip(names, views, strict=True))


def marked(run: sae_jax.Run, planted: np.ndarray, owners: np.ndarray) -> dict[str, float]:
    """For each kind of direction, the share that is found and rightly marked."""
    with open(run.folder / "units.csv", encoding="utf-8-sig") as file:
        marks = {int(row["unit"]): row["only_in"] for row in csv.DictReader(file)}
    a, b = (d / np.linalg.norm(d, axis=1, keepdims=True) for d in (planted, run.model.dictionary))
    nearest = (cosines := a @ b.T).argmax(axis=1)
    is_right = (cosines.max(axis=1) > _FOUND) & (np.array([marks[n] for n in nearest]) == owners)
    return {name or "shared": is_right[owners == name].mean() for name in np.unique(owners)}


def main(names: list[str]) -> None:
    for name in names or KINDS:
        (planted, owners, views), cells = generate(kind := KINDS[name]), []
        for learner in LEARNERS:
            settings = {
                "learner": learner,
                "hidden": round(_ROOM * len(owners)),
                "active": kind.active,
            }
            with tempfile.TemporaryDirectory() as out:
                started = time.monotonic()
                run = sae_jax.run(
                    "learn", views=views, out=out, baseline=False, report=False, **settings
                )
                shares = " / ".join(f"{100 * s:.0f}" for s in marked(run, planted, owners).values())
            cells.append(f"{shares} in {time.monotonic() - started:.0f} s")
        print(f"| {name} |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
