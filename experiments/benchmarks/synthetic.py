"""SynthSAEBench's generator, from SAELens, at a quarter of its 16,384 features."""

import numpy as np
import torch
from sae_lens import synthetic

FEATURES, INPUTS, HIDDEN, ACTIVE = 4096, 384, 1024, 12
"""As at full size, the dictionary has a quarter as many units as there are features, `ACTIVE` is
about how many of the commonest quarter fire in a row, and 4% of the inputs' count fire in all."""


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


def sample(model: synthetic.SyntheticModel, count: int) -> np.ndarray:
    torch.manual_seed(0)
    return torch.cat([model.sample(1024).half() for _ in range(count // 1024)]).numpy()
