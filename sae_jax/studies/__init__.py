"""The four studies. Importing this is quick: each one's mathematics loads on first use."""

from sae_jax.studies.classify.presets import STUDY as _CLASSIFY
from sae_jax.studies.correlate.presets import STUDY as _CORRELATE
from sae_jax.studies.features.presets import STUDY as _FEATURES
from sae_jax.studies.map.presets import STUDY as _MAP

STUDIES = {study.name: study for study in (_FEATURES, _CLASSIFY, _CORRELATE, _MAP)}
