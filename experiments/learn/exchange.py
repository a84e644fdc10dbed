"""Check `export` and `load` against SAELens itself: python -m experiments.learn.exchange."""

import itertools
import sys
import tempfile
from pathlib import Path

import numpy as np
import sae_lens
import torch

import sae_jax
from experiments.benchmarks.dictionary_peers import train_saelens

LEARNERS = ("topk_ae", "batch_topk_ae", "matryoshka_ae", "jumprelu_ae", "l1_ae")
LEARNERS += ("abs_topk_ae", "gated_ae")
_SIZES = {"d_in": 32, "d_sae": 96}
PEERS = (
    sae_lens.StandardTrainingSAEConfig(**_SIZES, apply_b_dec_to_input=False),
    sae_lens.TopKTrainingSAEConfig(**_SIZES, k=4, normalize_activations="expected_average_only_in"),
    sae_lens.BatchTopKTrainingSAEConfig(**_SIZES, k=4),
    sae_lens.AbsTopKTrainingSAEConfig(**_SIZES, k=4),
    sae_lens.GatedTrainingSAEConfig(**_SIZES),
    sae_lens.JumpReLUTrainingSAEConfig(**_SIZES),
)
_TOLERANCE = 1e-4


@torch.no_grad()
def agree(name: str, model: sae_jax.Model, folder: Path, x: np.ndarray) -> bool:
    peer, rows = sae_lens.SAE.load_from_disk(folder), torch.from_numpy(x)
    pairs = (model.features(x), peer.encode(rows)), (model.predict(x), peer(rows))
    codes, outputs = (np.abs(a - b.numpy()).max() / np.abs(a).max() for a, b in pairs)
    print(f"{name}: codes differ by {codes:.1e}, and reconstructions by {outputs:.1e}")
    return max(codes, outputs) < _TOLERANCE


def main(scratch: Path) -> bool:
    rng = np.random.default_rng(0)
    x = np.float32(5 + 3 * (rng.random((20_000, 64)) < 0.06) @ rng.normal(size=(64, 32)))
    sizes, checks = {"hidden": 96, "active": 4, "iterations": 200, "batch_size": 128}, []
    for learner in LEARNERS:
        run = sae_jax.run(
            "learn",
            x,
            learner=learner,
            out=scratch / learner,
            baseline=False,
            report=False,
            **sizes,
        )
        run.model.export(folder := scratch / f"{learner} exported")
        checks.append(agree(f"export of {learner}", run.model, folder, x[:500]))
    y = np.float32(np.abs(x[:, :20] - 5) + 7)
    for learner, skip in itertools.product(("topk_ae", "jumprelu_ae", "l1_ae"), (True, False)):
        given = {"data2": y, "learner": learner, "skip": skip, "baseline": False, "report": False}
        run = sae_jax.run("learn", x, out=scratch / f"{learner} {skip}", **given, **sizes)
        run.model.export(folder := scratch / f"{learner} {skip} exported")
        checks.append(agree(f"transcoder of {learner}, {skip=}", run.model, folder, x[:500]))
    for config in PEERS:
        peer = train_saelens(torch.from_numpy(x), config, steps=100, batch_size=128, rate=0.003)
        peer.save_inference_model(folder := scratch / config.architecture())
        checks.append(agree(f"load of {folder.name}", sae_jax.load(folder), folder, x[:500]))
    return all(checks)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(Path(scratch)))
