"""What a user would write in place of each command: python -m THIS STUDY DATA.npz SETTINGS.json.

Each prints its test score, and imports only what it needs, since start-up counts.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np


def _flat(images: np.ndarray) -> np.ndarray:
    return images.reshape(len(images), -1) / np.float32(255)


def features(data: Any, s: Any) -> float:
    import torch

    from experiments.benchmarks import extraction_peers, linear_peers, peers

    images, size = peers.tensor(data["x_train"]), s.patch_size
    windows = images.unfold(1, size, 1).unfold(2, size, 1).permute(0, 1, 2, 4, 5, 3)
    x = windows[tuple(torch.randint(n, (s.patches,)) for n in windows.shape[:3])].flatten(1) / 255
    x = (x - x.mean(1, True)) / (x.var(1, keepdim=True) + 10 / 255**2).sqrt()
    values, axes = torch.linalg.eigh(x.T.cov())
    weights = {"mean": x.mean(0), "whitening": axes * (values + s.whiten_epsilon).rsqrt() @ axes.T}
    shapes = (x.shape[1], s.hidden), (s.hidden, x.shape[1])
    up, down = (torch.nn.init.xavier_uniform_(x.new_empty(shape)) for shape in shapes)
    p = [up, x.new_full((s.hidden,), s.rho).logit(), down, torch.zeros_like(x[0])]
    x = (x - weights["mean"]) @ weights["whitening"]
    peers.adam([q.requires_grad_() for q in p], lambda batch: peers.sparse_cost(p, batch, s), x, s)
    layer = SimpleNamespace(
        deviation=1.0,
        whitening=SimpleNamespace(mean=weights["mean"], matrix=weights["whitening"]),
        params={"encoder": {"kernel": p[0].detach(), "bias": p[1].detach()}},
    )
    extract = extraction_peers.one_layer(SimpleNamespace(values=vars(s)), [layer], torch.float32)
    train, test = (
        peers.array(torch.cat([*map(extract, part.split(16))]))
        for part in (images, peers.tensor(data["x_test"]))
    )
    mean, scale = train.mean(axis=0), train.std(axis=0)
    svm = linear_peers.squared_hinge((train - mean) / scale, data["y_train"], s.svm_c)
    return np.mean(((test - mean) / scale @ svm[:-1] + svm[-1]).argmax(axis=1) == data["y_test"])


def classify(data: Any, s: Any) -> float:
    from experiments.benchmarks import peers, training_peers

    train, validation = (
        [peers.tensor(_flat(data[f"x_{split}"])), peers.tensor(data[f"y_{split}"]).long()]
        for split in ("train", "val")
    )
    return training_peers.mlps(train, validation, s, [s.learning_rate])[0]


def correlate(data: Any, s: Any) -> float:
    from experiments.benchmarks import linear_peers

    train, test = ([_flat(data[f"{v}_{split}"]) for v in "xy"] for split in ("train", "test"))
    return linear_peers.total_correlation(linear_peers.cca(train, s.components, s.ridge), test)


def map_views(data: Any, s: Any) -> float:
    from experiments.benchmarks import linear_peers

    x, y = _flat(data["x_train"]), _flat(data["y_train"])
    predict = linear_peers.nystrom_ridge(x, y, s.gamma, s.ridge, s.landmarks)
    return np.mean((predict(_flat(data["x_test"])).clip(0, 1) - _flat(data["y_test"])) ** 2)


if __name__ == "__main__":
    study, arrays, settings = sys.argv[1:]
    script = {"features": features, "classify": classify, "correlate": correlate, "map": map_views}
    print(script[study](np.load(arrays), SimpleNamespace(**json.loads(Path(settings).read_text()))))
