"""Recover SynthSAEBench's features, beside SAELens: python -m experiments.learn.synthetic FOLDER.

It uses SAELens's generator at a quarter of its 16,384 features, and keeps the rows in FOLDER.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import sae_lens
import torch
from sae_lens import synthetic
from sae_lens.synthetic.evals import ClassificationMetricsCalculator

import sae_jax
from experiments.benchmarks.dictionary_peers import train_saelens
from sae_jax.ops.scaling import shared_scaling

FEATURES, INPUTS, HIDDEN, ACTIVE = 4096, 384, 1024, 12
"""As at full size, the dictionary has a quarter as many units as there are features, `ACTIVE` is
about how many of the commonest quarter fire in a row, and 4% of the inputs' count fire in all."""
ROWS, STEPS, BATCH = 2**20, 2000, 512
FRESH_ROWS = 20_000
"""On these, each unit is scored as a detector of its nearest feature."""
LEARNERS = ("topk_ae", "batch_topk_ae", "matryoshka_ae", "jumprelu_ae", "l1_ae")
RECIPES = {name: {"learner": name} for name in LEARNERS} | {
    "matryoshka_ae, as_topk=0.4": {"learner": "matryoshka_ae", "as_topk": 0.4}
}
_SIZES = {"d_in": INPUTS, "d_sae": HIDDEN, "k": ACTIVE}
PEERS = {
    "BatchTopK": (sae_lens.BatchTopKTrainingSAEConfig(**_SIZES), 0.003),
    "Matryoshka": (
        sae_lens.MatryoshkaBatchTopKTrainingSAEConfig(
            **_SIZES, matryoshka_widths=[HIDDEN // 32, HIDDEN // 8, HIDDEN // 2, HIDDEN]
        ),
        0.003,
    ),
}
"""Each with the better of two learning rates."""


def generator() -> synthetic.SyntheticModel:
    config = synthetic.SyntheticModelConfig(
        num_features=FEATURES,
        hidden_dim=INPUTS,
        firing_probability=synthetic.ZipfianFiringProbabilityConfig(
            exponent=0.5, max_prob=0.4, min_prob=5e-4
        ),
        hierarchy=synthetic.HierarchyConfig(
            total_root_nodes=FEATURES // 128,
            branching_factor=4,
            max_depth=3,
            mutually_exclusive_portion=1.0,
            compensate_probabilities=True,
            scale_children_by_parent=True,
        ),
        orthogonalization=synthetic.OrthogonalizationConfig(num_steps=100, lr=3e-4),
        correlation=synthetic.LowRankCorrelationConfig(rank=25, correlation_scale=0.1),
        mean_firing_magnitudes=synthetic.LinearMagnitudeConfig(start=5.0, end=4.0),
        std_firing_magnitudes=synthetic.FoldedNormalMagnitudeConfig(mean=0.5, std=0.5),
        seed=42,
    )
    return synthetic.SyntheticModel(config)


def generate(folder: Path) -> None:
    model = generator()
    torch.manual_seed(0)
    rows = torch.cat([model.sample(1024).half() for _ in range(ROWS // 1024)])
    folder.mkdir(parents=True)
    np.save(folder / "features.npy", model.feature_dict.feature_vectors.detach().numpy())
    np.save(folder / "rows.npy", rows.numpy())
    fresh, sizes = model.sample_with_features(FRESH_ROWS)
    np.savez(folder / "fresh.npz", rows=fresh.numpy(), fired=(sizes > 0).numpy())


def main(folder: Path) -> None:
    if not folder.exists():
        generate(folder)
    features = torch.from_numpy(np.load(folder / "features.npy"))

    fresh, fired = np.load(folder / "fresh.npz").values()

    def show(name: str, directions: torch.Tensor, codes: torch.Tensor) -> None:
        cosine = synthetic.mean_correlation_coefficient(directions, features)
        detectors = ClassificationMetricsCalculator(directions, features)
        detectors.add_batch(codes, torch.from_numpy(fired))
        print(
            f"{name}: mean cosine {cosine:.3f}, F1 {detectors.compute().f1_score:.3f}", flush=True
        )

    sizes = {"hidden": HIDDEN, "active": ACTIVE, "iterations": STEPS, "batch_size": BATCH}
    for name, settings in RECIPES.items():
        with tempfile.TemporaryDirectory() as out:
            quiet = {"baseline": False, "report": False, "out": out}
            model = sae_jax.run("learn", folder / "rows.npy", **sizes, **settings, **quiet).model
        show(name, torch.tensor(model.dictionary), torch.tensor(model.features(fresh)))
    rows = np.load(folder / "rows.npy").astype(np.float32)
    scaling = shared_scaling(rows)
    rows, scaled = (torch.from_numpy(scaling.rows(x)) for x in (rows, fresh))
    for name, (config, rate) in PEERS.items():
        model = train_saelens(rows, config, steps=STEPS, batch_size=BATCH, rate=rate)
        with torch.no_grad():
            show(f"SAELens {name}", model.W_dec, model.encode(scaled))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
