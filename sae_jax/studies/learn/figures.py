"""What the report of `learn` shows: one trial's units, and all trials together."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import numpy.typing as npt

from sae_jax.data import Dataset, ImageSchema
from sae_jax.data.harvested import Harvested, pieces
from sae_jax.models.autoencoder import decoder_of
from sae_jax.models.learning import EXAMPLES, FeatureStats
from sae_jax.reporting import panels
from sae_jax.reporting.panels import Panel
from sae_jax.reporting.results import Results, ScanPoint, SeedGroup
from sae_jax.settings import show
from sae_jax.studies.learn.plan import validation_examples
from sae_jax.studies.learn.scores import agreement
from sae_jax.studies.learn.settings import PCA
from sae_jax.studies.learn.tiling import Tiling

_DRAWN_DIRECTIONS, _DRAWN_UNITS = 256, 12
_LONGEST_EXAMPLE = 80
_SPARSITY_SETTINGS = ("active", "l1", "rho", "beta")


def density_histogram(density: np.ndarray) -> Panel:
    logs = np.log10(density[density > 0])
    counts, edges = np.histogram(logs, 30, (min(np.floor(logs.min(initial=0)), -1), 0))
    outline = {"units": (10 ** edges.repeat(2), np.r_[0, counts.repeat(2), 0])}
    title = f"Density of the {len(logs):,} live units, of {len(density):,}"
    return panels.curves(
        title, "share of validation rows that use a unit", "units", outline, log="x"
    )


def _in_context(source: Harvested, places: np.ndarray) -> Iterator[str]:
    records, which = np.unique(source.records_of(places), return_inverse=True)
    texts = pieces(source.inputs(records))
    for number, at in zip(which, places - source.starts[records[which]], strict=True):
        before, after = "".join(texts[number][max(0, at - 8) : at]), texts[number][at + 1 : at + 4]
        yield f"{before[-40:]}[{texts[number][at]}]{''.join(after)}"


def _row_names(data: Dataset, tiling: Tiling, rows: np.ndarray) -> np.ndarray:
    wanted, back = np.unique(rows, return_inverse=True)
    examples, tiles = np.divmod(wanted, tiling.tiles)
    samples, numbers = data.validation.samples, data.validation.numbers[examples]
    texts = samples.ids if samples.captions is None else samples.captions
    names = [str(name) for name in np.asarray(texts[numbers])]
    if (source := data.harvested) and not (source.origin["pool"] or source.origin["of_images"]):
        names = [*_in_context(source, samples.places_of(numbers))]
    if tiling.tiles > 1:
        corners = np.stack(np.divmod(tiles, tiling.grid[1]), axis=1) * tiling.tile[:2]
        names = [f"{name} at {y},{x}" for name, (y, x) in zip(names, corners, strict=True)]
    return np.array([name[:_LONGEST_EXAMPLE] for name in names], object)[back.reshape(rows.shape)]


def units_table(
    found: FeatureStats, data: Dataset, tiling: Tiling, about: Mapping[str, np.ndarray]
) -> Panel:
    """`about` has further columns. The units that belong to one view come first."""
    peaks = np.asarray(found.peaks)
    order = np.lexsort((-peaks[:, -1], about.get("only_in", np.full(len(peaks), "")) == ""))
    names = np.where(peaks > 0, _row_names(data, tiling, np.asarray(found.peak_rows)), "")
    columns = {"unit": order} | {name: cells[order] for name, cells in about.items()}
    columns |= {"density": found.density[order], "peak": peaks[order, 0]}
    columns |= {f"example_{rank + 1}": names[order, rank] for rank in range(EXAMPLES)}
    return panels.table("Units and their strongest validation examples", columns)


def pictures(
    found: FeatureStats, dictionary: np.ndarray, data: Dataset, tiling: Tiling
) -> Iterator[tuple[str, Panel]]:
    if not isinstance(schema := data.schemas[0], ImageSchema):
        return
    directions = dictionary.reshape(-1, *tiling.tile)
    yield (
        "dictionary",
        panels.tiles("Directions", directions[:_DRAWN_DIRECTIONS], signed=True, compare=True),
    )
    units = np.argsort(-np.asarray(found.peaks)[:, -1], kind="stable")[:_DRAWN_UNITS]
    patches = tiling.input_rows(validation_examples(data, tiling))[
        np.asarray(found.peak_rows)[units].T
    ]
    patches = (patches - schema.low) / (schema.high - schema.low)
    patches[np.asarray(found.peaks)[units].T <= 0] = 1
    heads = dictionary[units] / (np.abs(dictionary[units]).max(axis=1, keepdims=True) + 1e-30)
    sheet = np.concatenate([0.5 + heads[None] / 2, patches]).reshape(-1, *tiling.tile)
    captions = [*map(str, units), *[""] * (len(sheet) - len(units))]
    names = ["unit", *(f"example {rank + 1}" for rank in range(EXAMPLES))]
    yield "examples", panels.tiles("Strongest examples", sheet, captions=captions, rows=names)


def frontier(results: Results, score: str, label: str) -> Panel | None:
    """One line for the trials that differ only in how sparse they are asked to be."""
    lines: dict[str, list[SeedGroup]] = {}
    for setting in results.settings:
        others = (n for n in results.scanned if n not in (*_SPARSITY_SETTINGS, "learner"))
        parts = [str(setting.first["settings"]["learner"])]
        parts += [f"{name}={show(setting.values[name])}" for name in others]
        lines.setdefault(", ".join(parts), []).append(setting)
    plain = (s.baseline for s in results.settings if s.baseline)
    lines["baseline: pca"] = [seeds for seeds in plain if seeds.first["name"] == PCA]
    series = {}
    for name, members in lines.items():
        points = {(seeds.mean("l0"), seeds.mean(f"test_{score}")) for seeds in members}
        if known := sorted((l0, fvu) for l0, fvu in points if l0 is not None and fvu is not None):
            series[name] = [l0 for l0, _ in known], [fvu for _, fvu in known]
    return (
        panels.curves(f"Frontier of the {label}", "L0", label, series, log="xy") if series else None
    )


def _seed_agreement(results: Results, setting: ScanPoint) -> float:
    def directions(trial: int | str) -> np.ndarray:
        return np.asarray(decoder_of(results.folder.tree(trial, "weights")["params"])["kernel"])

    each = (directions(result["trial"]) for result in setting.good)
    return float(np.mean([agreement(*pair) for pair in itertools.pairwise(each)]))


def agreement_table(results: Results) -> Panel | None:
    repeated: Sequence[ScanPoint] = [
        setting for setting in results.settings if len(setting.good) > 1
    ]
    columns: dict[str, npt.ArrayLike] = {
        "trial": [results.label(setting) for setting in repeated],
        "seeds": [len(setting.good) for setting in repeated],
        "mean_cosine": [_seed_agreement(results, setting) for setting in repeated],
    }
    return panels.table("Agreement between seeds", columns) if repeated else None
