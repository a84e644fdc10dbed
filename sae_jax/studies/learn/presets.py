"""Presets of the `learn` study."""

from sae_jax.studies.presets import Preset

_SPARSE = ("topk_ae", "batch_topk_ae", "jumprelu_ae", "matryoshka_ae", "l1_ae")

PRESETS = {
    "learners": Preset(
        "The five sparse learners at one L0",
        "SCORE",
        "TIME",
        {},
        {name: {"learner": name} for name in _SPARSE},
    ),
}
