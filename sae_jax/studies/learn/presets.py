"""Presets of the `learn` study."""

from sae_jax.studies.presets import Preset

_SPARSE = ("topk_ae", "batch_topk_ae", "jumprelu_ae", "matryoshka_ae", "l1_ae")

PRESETS = {
    "learners": Preset(
        "The five sparse learners at one L0",
        "FVU 0.22 to 0.32 on DINOv2 tokens, with 1,024 units and 600 steps of 256",
        "95 s on one core",
        {},
        {name: {"learner": name} for name in _SPARSE},
    ),
}
