"""Several views: planted columns, and real data beside cca-zoo.

python -m experiments.views planted [SEED]
python -m experiments.views tumours DIR     # mrna_train.csv, mirna_train.csv, protein_train.csv
python -m experiments.views digits DIR      # UCI's multiple features, as mvlearn has them
"""

import functools
import itertools
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

import sae_jax
from sae_jax.data import Dataset, Source, Split
from sae_jax.models.dcca import pair_correlations
from sae_jax.studies import runner
from sae_jax.studies.correlate.study import STUDY

_SHRINKAGES = (0.0, 0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99)
_STABLE = 0.6
Views = Sequence[np.ndarray]
Encode = Callable[[Views], Views]


def planted(seed: str = "1") -> None:
    """Three views of 120 rows and 300 columns, of which 8 follow one shared factor."""
    rng = np.random.default_rng(int(seed))
    print("| Loading | True columns that are stable | False ones, in a set | Columns kept |")
    for loading in (0.5, 0.6, 0.7, 0.8):
        counts = []
        for _ in range(5):
            shared, views = rng.normal(size=(120, 1)), {}
            for name in "abc":
                x = rng.normal(size=(120, 300))
                x[:, 8:] += 0.3 * rng.normal(size=(120, 3)) @ rng.normal(size=(3, 292))
                x[:, :8] = (
                    loading * shared * rng.choice([-1, 1], 8) + (1 - loading**2) ** 0.5 * x[:, :8]
                )
                views[name] = x
            with tempfile.TemporaryDirectory() as out:
                given = {"method": "sparse", "components": 2, "baseline": False, "report": False}
                run = sae_jax.run("correlate", views=views, out=out, **given)
                found = pd.read_csv(run.folder / "loadings.csv").query("component == 1")
                is_true = found[found.stability >= _STABLE].column <= 8
                counts.append([is_true.sum() / 24, (~is_true).sum(), run.results[0]["chosen_keep"]])
        true, false, kept = np.mean(counts, axis=0)
        print(f"| {loading} | {true:.0%} | {false:.1f} | {kept:.0f} |", flush=True)


def _correlations(codes: Views) -> np.ndarray:
    """(pairs, components)."""
    return pair_correlations(np.stack(codes, axis=1), np.ones((len(codes[0]), len(codes)), bool))


def _total(codes: Views) -> float:
    return _correlations(codes).mean(axis=0).sum()


def _standardised(fold: Dataset) -> list[list[np.ndarray]]:
    moments = [(x.mean(axis=0), x.std(axis=0) + 1e-12) for x in fold.train.arrays]
    splits: Sequence[Split] = fold.train, fold.validation, fold.test
    return [[(x - m) / s for x, (m, s) in zip(own.arrays, moments, strict=True)] for own in splits]


def _linear_peer(kind: type, train: Views, validation: Views, components: int) -> object:
    """With the shrinkage that does best on the validation rows."""
    fits = (kind(components, shrinkage=shrinkage).fit(train) for shrinkage in _SHRINKAGES)
    return max(fits, key=lambda fit: _total(fit.transform(validation)))


def tumours(folder: str) -> None:
    """The first component's correlations, as a mean over the same five test folds."""
    from cca_zoo.linear import MCCA

    views = {name: f"{folder}/{name}_train.csv" for name in ("mrna", "mirna", "protein")}
    data, found = STUDY.load(Source(views=views), None), []
    for fold in data.folds:
        train, validation, test = _standardised(fold)
        shrinkage = _linear_peer(MCCA, train, validation, 1).shrinkage
        both = [*map(np.vstack, zip(train, validation, strict=True))]
        theirs = MCCA(1, shrinkage=shrinkage).fit(both).transform(test)
        model, _ = runner.fit(STUDY, STUDY.settings.of({"method": "cca", "components": 1}), fold)
        ours = [model.features(x, view) for view, x in enumerate(fold.test.arrays)]
        found.append([_correlations(codes)[:, 0] for codes in (ours, theirs)])
    print("| |", *(f"{a} and {b} |" for a, b in itertools.combinations(views, 2)))
    for name, row in zip(("sae-jax", "MCCA"), np.mean(found, axis=0), strict=True):
        print(f"| {name} |", *(f"{value:.3f} |" for value in row))


def _deep_peer(
    loss: object, train: Views, validation: Views, components: int, rate: float
) -> Encode:
    """cca-zoo's loss in a plain loop, with the best of its epochs on the validation rows."""
    import torch
    from cca_zoo.linear import MCCA
    from torch import nn

    torch.manual_seed(0)
    nets = nn.ModuleList(
        nn.Sequential(
            *(nn.Linear(x.shape[1], 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()),
            nn.Linear(256, components),
        )
        for x in train
    )
    tensors = [torch.tensor(x, dtype=torch.float32) for x in train]
    optimizer, best = torch.optim.AdamW(nets.parameters(), rate, fused=True), (-np.inf, {})
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: min(1, 2 - epoch / 40))

    @torch.no_grad()
    def codes(views: Views) -> Views:
        pairs = zip(nets, views, strict=True)
        return [np.float64(net(torch.tensor(x, dtype=torch.float32))) for net, x in pairs]

    def encoder() -> Encode:
        linear = MCCA(components, shrinkage=1e-6).fit(codes(train))
        return lambda views: linear.transform(codes(views))

    for epoch in range(80):
        for rows in torch.randperm(len(tensors[0])).split(256):
            loss([net(x[rows]) for net, x in zip(nets, tensors, strict=True)]).backward()
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()
        if epoch % 10 == 9 and (score := _total(encoder()(validation))) > best[0]:
            best = score, {name: value.clone() for name, value in nets.state_dict().items()}
    nets.load_state_dict(best[1])
    return encoder()


def digits(folder: str) -> None:
    """Six components of six views. Times count compiling, and leave out imports."""
    from cca_zoo.deep.objectives import GCCALoss, MCCALoss
    from cca_zoo.linear import GCCA, MCCA

    order = np.random.default_rng(0).permutation(2000)  # The files are sorted by digit.
    paths = sorted(Path(folder).glob("mfeat-*.csv"))
    views = {p.stem[6:]: np.loadtxt(p, delimiter=",", skiprows=1)[order, :-1] for p in paths}
    data = STUDY.load(Source(views=views), None)
    train, validation, test = _standardised(data)

    def ours(**given: object) -> Encode:
        model, _ = runner.fit(STUDY, STUDY.settings.of({"components": 6, **given}), data)
        raw = {id(validation): data.validation, id(test): data.test}
        return lambda own: [model.features(x, n) for n, x in enumerate(raw[id(own)].arrays)]

    def linear(kind: type) -> Encode:
        return _linear_peer(kind, train, validation, 6).transform

    methods = {"cca": lambda: ours(method="cca"), "dcca": lambda: ours(method="dcca")}
    methods |= {kind.__name__: functools.partial(linear, kind) for kind in (MCCA, GCCA)}
    for kind, rate in itertools.product((MCCALoss, GCCALoss), (0.001, 0.003)):
        deep = functools.partial(_deep_peer, kind(1e-4), train, validation, 6, rate)
        methods[f"D{kind.__name__[:4]}, rate {rate}"] = deep
    print("| Method | Validation | Test | Seconds |")
    for name, fit in methods.items():
        started = time.perf_counter()
        encode, seconds = fit(), time.perf_counter() - started
        scores = (f"{_total(encode(own)):.3f} |" for own in (validation, test))
        print(f"| {name} |", *scores, f"{seconds:.1f} |", flush=True)


if __name__ == "__main__":
    {"planted": planted, "tumours": tumours, "digits": digits}[sys.argv[1]](*sys.argv[2:])
