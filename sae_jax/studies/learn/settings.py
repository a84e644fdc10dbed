"""Settings and presets of the `learn` study."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Self

from sae_jax.models.learners import LEARNERS
from sae_jax.models.learners.topk_ae import K_ANNEAL
from sae_jax.models.sparse_coder import REVIVAL, TIED, USUAL_REVIVAL
from sae_jax.optimize import optimizers
from sae_jax.settings import Settings, setting
from sae_jax.studies.presets import Preset

BASELINES = PCA, RIDGE = "pca", "ridge"
OVERRIDDEN = ("active", "tied", "revival", "k_anneal", "l1")
"""Learners declare these too, with defaults that suit `features`. Here they default to auto."""


@dataclasses.dataclass(frozen=True)
class LearnSettings(Settings):
    steps = {
        "Task": "seed train_size",
        "Rows": "patch_size scale",
        "Dictionary": "init learner hidden active tied revival k_anneal l1 skip",
        "Training": "solver iterations batch_size devices",
        "Optimiser": "optimizer learning_rate beta1 beta2 precondition",
        "Judging": "judged_tokens",
    }

    patch_size: int | None = setting(
        None, "Side of an image's patches; auto is 8, or all of a small image.", at_least=1
    )
    scale: str | None = setting(
        None,
        "One scale for all columns, or one each; auto is columns for a table in mixed units.",
        choices=("shared", "columns"),
    )

    init: str | None = setting(
        None,
        "A dictionary to start from: ours, SAELens's, sparsify's or Gemma Scope's.",
        naming=lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path,
    )
    learner: str = setting(
        "topk_ae", "What learns the dictionary.", choices=BASELINES, among=LEARNERS
    )
    hidden: int | None = setting(
        None, "Number of units; auto is 8 for each input, or fewer if rows are few.", at_least=1
    )
    active: int | None = setting(
        None,
        "The L0 to aim at; auto is 32, or an eighth of the inputs if less.",
        traced=True,
        at_least=1,
    )
    tied: bool | None = setting(None, f"{TIED} Auto is false.")
    revival: float | None = setting(
        None, f"{REVIVAL} Auto is {USUAL_REVIVAL}.", traced=True, at_least=0
    )
    k_anneal: float | None = setting(
        None, f"{K_ANNEAL} Auto is up to 2.", traced=True, at_least=1, at_most=8
    )
    l1: float | None = setting(
        None,
        "Weight of l1_ae's penalty; auto adjusts it to reach `active`.",
        traced=True,
        at_least=0,
    )
    skip: bool | None = setting(None, "Give a transcoder a linear skip connection; auto is true.")

    solver: str | None = setting(
        None,
        "Auto is adam, which streams all rows; lbfgs trains on a sample.",
        choices=("adam", "lbfgs"),
    )
    iterations: int | None = setting(
        None, "Steps; auto suits the dictionary, and 0 only judges `init`.", at_least=0
    )
    batch_size: int | None = setting(
        None, "Rows in one step; auto is 1,024, or less if rows are few.", at_least=2
    )
    optimizer: str | None = setting(
        None,
        "row_adam, or one of optax's, such as adam or lion; auto suits the learner.",
        naming=optimizers.name_of,
    )
    learning_rate: float | None = setting(
        None, "Auto suits the learner and the steps.", traced=True, above=0
    )
    beta1: float | None = setting(
        None, "Decay of the mean gradient; auto is 0.6 for Adam.", traced=True, at_least=0, below=1
    )
    beta2: float | None = setting(
        None,
        "Decay of the mean squared gradient; auto is 0.9 for Adam.",
        traced=True,
        at_least=0,
        below=1,
    )
    precondition: bool | None = setting(
        None, "Train the encoder on partly whitened rows; auto is true for a wide sparse coder."
    )
    devices: int = setting(1, "Devices that each trial is divided among.", at_least=1)
    judged_tokens: int = setting(
        4096,
        "Test tokens on which the reconstruction is spliced into the model; 0 for none.",
        at_least=0,
    )

    @classmethod
    def of(cls, values: Mapping[str, object]) -> Self:
        others = super().of(
            {name: value for name, value in values.items() if name not in OVERRIDDEN}
        )
        return dataclasses.replace(others, **{name: values.get(name) for name in OVERRIDDEN})  # type: ignore[arg-type]


_SPARSE = ("topk_ae", "batch_topk_ae", "jumprelu_ae", "matryoshka_ae", "l1_ae")

PRESETS = {
    "learners": Preset(
        "The five sparse learners at one L0",
        "FVU 0.22 to 0.32 on DINOv2 tokens, with 1,024 units and 600 steps of 256",
        "85 s on one core",
        {},
        {name: {"learner": name} for name in _SPARSE},
    ),
}
