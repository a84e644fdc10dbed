"""The rows that release 0.2.0 held out. Published scores rest on them, so they must not move."""

import hashlib

import numpy as np
import pandas as pd
import pytest

from sae_jax.data import Source, load_labelled, load_paired, load_unlabelled


def digest(data):
    splits = [s for part in (data, *data.folds) for s in (part.train, part.validation, part.test)]
    ids = [[str(name) for name in split.ids] for split in splits]
    return hashlib.sha256(repr(ids).encode()).hexdigest()[:10]


def table(kind, rows):
    random = np.random.RandomState(rows)
    frame = pd.DataFrame(random.normal(size=(rows, 4)).round(3), columns=list("abcd"))
    frame["label"] = random.choice(["x", "y", "z"], rows, p=[0.6, 0.3, 0.1])
    if kind == "sorted":
        return frame.sort_values("label", kind="stable").reset_index(drop=True)
    if kind == "mixed":
        site, names = random.choice(list("pqr"), rows), [f"s{n}" for n in range(rows)]
        gaps = {"a": frame.a.mask(frame.b > 1), "label": frame.label.mask(frame.c > 1)}
        return frame.assign(id=names, site=site, age=random.randint(18, 90, rows), **gaps)
    if kind == "subjects":
        return frame.assign(subject=random.randint(rows // 8, size=rows))
    if kind == "copies":
        return frame.iloc[random.randint(rows // 2, size=rows)].reset_index(drop=True)
    if kind == "series":
        walk = frame[list("abcd")].cumsum()
        return walk.assign(label=np.where(walk.a > walk.a.median(), "x", "y"))
    return frame


LOADERS = {
    "classify": lambda data: load_labelled(Source(data), validation=True, test_folds=None),
    "features": lambda data: load_labelled(Source(data), validation=False, test_folds=None),
    "map": lambda data: load_paired(Source(data, label="d"), test_folds=None),
    "halves": lambda data: load_paired(Source(data), test_folds=None),
    "learn": lambda data: load_unlabelled(Source(data), validation=True),
}
TABLES = {
    ("plain", 150): "d9a2753655 c7ef3fb37d 7c995c1a05",
    ("plain", 1200): "3e19a734aa c9b6a9d73b c9b6a9d73b",
    ("sorted", 150): "204647d857 c7ef3fb37d 7c995c1a05",
    ("sorted", 1200): "72108e4f0c c9b6a9d73b c9b6a9d73b",
    ("mixed", 150): "71eede45b7 8c8f45eb46 3e7fe6fcc0",
    ("mixed", 1200): "a9822970b1 80ac4b4eac 80ac4b4eac",
    ("subjects", 150): "00bb53c966 cd81bfce93 9c57d647b3",
    ("subjects", 1200): "fd56dd0062 faac8146c5 faac8146c5",
    ("copies", 150): "e535540197 1e969e9d68 1e63d90dc5",
    ("copies", 1200): "8e599348b0 d58283e068 d58283e068",
    ("series", 150): "5e97dab810 fc3a334810 98fb50dd53",
    ("series", 1200): "62eda7551a 265d4bc260 5238aa3484",
}
PUBLISHED = {
    "digits": "c52cf2bf6b afc590e78a 22863f94f2 22863f94f2",
    "mnist": "47826ecfb9 387fd0c90e 47826ecfb9 47826ecfb9",
    "cifar10": "47826ecfb9 387fd0c90e 47826ecfb9 47826ecfb9",
    "cifar100": "47826ecfb9 387fd0c90e 47826ecfb9 47826ecfb9",
}


@pytest.mark.parametrize(("kind", "rows"), TABLES)
def test_tables(tmp_path, kind, rows):
    table(kind, rows).to_csv(path := tmp_path / "table.csv", index=False)
    found = [digest(LOADERS[study](path)) for study in ("classify", "map", "learn")]
    assert " ".join(found) == TABLES[kind, rows]


@pytest.mark.parametrize("name", PUBLISHED)
def test_published_sets(request, name):
    data = name if name == "digits" else request.getfixturevalue(name).folder
    found = [digest(LOADERS[study](data)) for study in ("classify", "features", "halves", "learn")]
    assert " ".join(found) == PUBLISHED[name]
