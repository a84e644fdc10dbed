"""The figures and tables of `learn`: those of one trial's units, and those that compare trials."""

import itertools
from collections.abc import Iterator

import numpy as np

from sae_jax.data import Dataset, ImageSchema
from sae_jax.data.harvested import HarvestedShards, token_texts
from sae_jax.models.autoencoder import decoder_of
from sae_jax.models.learning import PEAKS_PER_UNIT, FeatureStats
from sae_jax.reporting import panels
from sae_jax.reporting.panels import Panel
from sae_jax.reporting.results import Results, ScanPoint, SeedGroup
from sae_jax.settings import show
from sae_jax.studies.learn import sharing
from sae_jax.studies.learn.coder import Coder
from sae_jax.studies.learn.plan import validation_examples
from sae_jax.studies.learn.scores import agreement
from sae_jax.studies.learn.settings import PCA
from sae_jax.studies.learn.tiling import Tiling

_DRAWN_DIRECTIONS, _DRAWN_UNITS, _MAX_EXAMPLE_LENGTH = 256, 12, 80
_SPARSITY_SETTINGS = ("active", "l1", "rho", "beta")
_FRONTIERS = {
    "frontier": ("test_fvu", "test FVU"),
    "frontier_kl": ("test_kl", "KL in the model"),
    "frontier_ce": ("test_ce_increase", "rise in cross-entropy"),
    "frontier_output": ("test_output_fvu", "FVU of the last layer"),
}


def _density_histogram(density: np.ndarray) -> Panel:
    logs = np.log10(density[density > 0], dtype=float)
    counts, edges = np.histogram(logs, 30, (min(np.floor(logs.min(initial=0)), -1), 0))
    outline = {"units": (10 ** edges.repeat(2), np.r_[0, counts.repeat(2), 0])}
    title = f"Density of the {len(logs):,} live units, of {len(density):,}"
    x_label = "share of validation rows that use a unit"
    return panels.curves(title, x_label, "units", outline, log="x")


def _tokens_in_context(source: HarvestedShards, places: np.ndarray) -> Iterator[str]:
    records, which = np.unique(source.records_of(places), return_inverse=True)
    texts = token_texts(source.inputs(records))
    for number, at in zip(which, places - source.starts[records[which]], strict=True):
        before, after = "".join(texts[number][max(0, at - 8) : at]), texts[number][at + 1 : at + 4]
        yield f"{before[-40:]}[{texts[number][at]}]{''.join(after)}"


def _row_names(data: Dataset, tiling: Tiling, rows: np.ndarray) -> np.ndarray:
    """Name validation rows by their context, caption or id, and a tile also by its corner."""
    distinct, inverse = np.unique(rows, return_inverse=True)
    examples, tiles = np.divmod(distinct, tiling.tiles)
    samples, numbers = data.validation.samples, data.validation.numbers[examples]
    if (source := data.harvested) and not (source.origin["pool"] or source.origin["of_images"]):
        names = [*_tokens_in_context(source, samples.places_of(numbers))]
    else:
        texts = samples.ids if samples.captions is None else samples.captions
        names = [str(name) for name in np.asarray(texts[numbers])]
    if tiling.tiles > 1:
        corners = np.stack(np.divmod(tiles, tiling.grid[1]), axis=1) * tiling.tile[:2]
        names = [f"{name} at {y},{x}" for name, (y, x) in zip(names, corners, strict=True)]
    return np.array([name[:_MAX_EXAMPLE_LENGTH] for name in names], object)[inverse]


def _units_table(stats: FeatureStats, coder: Coder, data: Dataset) -> Panel:
    """The strongest units come first, after those of a crosscoder that belong to one view."""
    peaks, shares = np.asarray(stats.peaks), coder.weights.sharing
    columns = {"unit": np.arange(len(peaks))}
    columns |= sharing.unit_columns(shares, [*data.train.views]) if shares else {}
    columns |= {"density": np.asarray(stats.density), "peak": peaks[:, 0]}
    names = np.where(peaks > 0, _row_names(data, coder.tiling, np.asarray(stats.peak_rows)), "")
    columns |= {f"example_{rank + 1}": names[:, rank] for rank in range(PEAKS_PER_UNIT)}
    order = np.lexsort([-peaks[:, -1], *([shares.only_in < 0] if shares else [])])
    title = "Units and their strongest validation examples"
    return panels.table(title, {name: cells[order] for name, cells in columns.items()})


def _strongest_patches(
    stats: FeatureStats, coder: Coder, data: Dataset, schema: ImageSchema
) -> Panel:
    tiling, peaks = coder.tiling, np.asarray(stats.peaks)
    units = np.argsort(-peaks[:, -1], kind="stable")[:_DRAWN_UNITS]
    rows = tiling.input_rows(validation_examples(data, tiling))
    patches = (rows[np.asarray(stats.peak_rows)[units].T] - schema.low) / (schema.high - schema.low)
    patches[peaks[units].T <= 0] = 1
    directions = coder.dictionary[units]
    directions /= np.abs(directions).max(axis=1, keepdims=True) + 1e-30
    sheet = np.concatenate([0.5 + directions[None] / 2, patches]).reshape(-1, *tiling.tile)
    captions = [*map(str, units), *[""] * (len(sheet) - len(units))]
    names = ["unit", *(f"example {rank + 1}" for rank in range(PEAKS_PER_UNIT))]
    return panels.tiles("Strongest examples", sheet, captions=captions, rows=names)


def describe_units(stats: FeatureStats, coder: Coder, data: Dataset) -> dict[str, Panel]:
    shown = {"density": _density_histogram(np.asarray(stats.density))}
    shown["units"] = _units_table(stats, coder, data)
    if isinstance(schema := data.schemas[0], ImageSchema):
        directions = coder.dictionary[:_DRAWN_DIRECTIONS].reshape(-1, *coder.tiling.tile)
        shown["dictionary"] = panels.tiles("Directions", directions, signed=True, compare=True)
        shown["examples"] = _strongest_patches(stats, coder, data, schema)
    return shown


def _frontiers(results: Results) -> Iterator[tuple[str, Panel]]:
    """Plot each score against L0. A line joins the trials that differ only in their sparsity."""
    others = [name for name in results.scanned if name not in (*_SPARSITY_SETTINGS, "learner")]
    lines: dict[str, list[SeedGroup]] = {}
    for point in results.points:
        parts = [str(point.first["settings"]["learner"])]
        parts += [f"{name}={show(point.values[name])}" for name in others]
        lines.setdefault(", ".join(parts), []).append(point)
    baselines = (point.baseline for point in results.points if point.baseline)
    lines["baseline: pca"] = [seeds for seeds in baselines if seeds.first["name"] == PCA]
    for figure, (column, label) in _FRONTIERS.items():
        series = {}
        for name, members in lines.items():
            points = {(seeds.mean("l0"), seeds.mean(column)) for seeds in members}
            if known := sorted((x, y) for x, y in points if x is not None and y is not None):
                series[name] = [x for x, _ in known], [y for _, y in known]
        if series:
            yield figure, panels.curves(f"Frontier of the {label}", "L0", label, series, log="xy")


def _seed_agreement(results: Results, point: ScanPoint) -> float:
    weights = (results.folder.tree(result["trial"], "weights") for result in point.good)
    directions = (np.asarray(decoder_of(tree["params"])["kernel"]) for tree in weights)
    return float(np.mean([agreement(*pair) for pair in itertools.pairwise(directions)]))


def compare_trials(results: Results) -> dict[str, Panel]:
    shown = dict(_frontiers(results))
    if repeated := [point for point in results.points if len(point.good) > 1]:
        shown["agreement"] = panels.table(
            "Agreement between seeds",
            {
                "trial": [results.label(point) for point in repeated],
                "seeds": [len(point.good) for point in repeated],
                "mean_cosine": [_seed_agreement(results, point) for point in repeated],
            },
        )
    return shown
