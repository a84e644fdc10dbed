"""The folder that SAELens saves and loads: `cfg.json` and `sae_weights.safetensors`."""

from collections.abc import Mapping
from pathlib import Path
from typing import cast

import ml_dtypes  # noqa: F401 (it teaches NumPy the name bfloat16)
import numpy as np
import safetensors.numpy

from sae_jax.data import TableSchema
from sae_jax.data.limits import reporting_damage
from sae_jax.errors import UsageError
from sae_jax.models.autoencoder import Params, decoder_of
from sae_jax.models.learner import export_of
from sae_jax.ops.scaling import Scaling
from sae_jax.storage import files
from sae_jax.studies.learn.coder import Coder, Weights
from sae_jax.studies.learn.settings import LearnSettings
from sae_jax.studies.study import Adopted

CONFIG, WEIGHTS = "cfg.json", "sae_weights.safetensors"
_FORMAT_VERSION = "6.0.0"
"""SAELens reads a folder that names no version by the rules of its old releases."""
_LEARNERS = {"standard": "l1_ae", "topk": "topk_ae", "jumprelu": "jumprelu_ae"}


def export(s: LearnSettings, coder: Coder) -> dict[str, bytes]:
    """Files by name. The scaling is folded into the weights, so the codes stay the same."""
    params, scaling = coder.weights
    if (form := export_of(coder.learner.build())) is None:
        raise UsageError(
            f"SAELens has no autoencoder with the code of {s.learner}. It can load topk_ae, "
            "batch_topk_ae, jumprelu_ae, matryoshka_ae and l1_ae, and a learner of your own "
            "whose `export` names an architecture."
        )
    if scaling.bends:
        raise UsageError(
            "This model compresses the heavy tails of some columns, which SAELens cannot do. "
            "Train one with scale=shared."
        )
    encoder, decoder = params["encoder"], decoder_of(params)
    kernel = np.float64(encoder["kernel"]) / np.reshape(scaling.scale, (-1, 1))
    shift = decoder.get("bias", 0) * scaling.scale
    # SAELens takes b_dec off its input, which spares single precision a large offset.
    centre = np.float32(scaling.offset + shift)
    tensors = {
        "W_enc": kernel,
        "b_enc": encoder["bias"] + (centre - scaling.offset) @ kernel,
        "W_dec": coder.dictionary,
        "b_dec": centre,
    }
    tensors |= {name: encoder[name] for name in form.arrays}
    config = {
        "architecture": form.architecture,
        "d_in": kernel.shape[0],
        "d_sae": kernel.shape[1],
        **form.config,
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": True,
        "normalize_activations": "none",
        "reshape_activations": "none",
        "metadata": {"sae_lens_version": _FORMAT_VERSION, "sae_lens_training_version": None},
    }
    arrays = {name: np.ascontiguousarray(value, np.float32) for name, value in tensors.items()}
    return {WEIGHTS: safetensors.numpy.save(arrays), CONFIG: files.to_json(config).encode()}


def _architecture(config: Mapping[str, object], names: set[str]) -> tuple[str, object]:
    """Its name in today's SAELens, and its k."""
    architecture, k = str(config.get("architecture", "standard")), config.get("k")
    activation = config.get("activation_fn_str") or config.get("activation_fn") or "relu"
    if activation == "topk" and isinstance(options := config.get("activation_fn_kwargs"), dict):
        architecture, k = "abstopk" if options.get("signed") else "topk", options.get("k")
    elif activation != "relu":
        architecture = str(activation)
    if architecture not in _LEARNERS:
        raise ValueError(f"its architecture is {architecture!r}, not {', '.join(_LEARNERS)}")
    if (normalise := config.get("normalize_activations") or "none") != "none":
        raise ValueError(f"it needs its inputs normalised, by {normalise!r}")
    if "scaling_factor" in names or "finetuning_scaling_factor" in names:
        raise ValueError("it has fine-tuned scaling factors")
    if architecture == "topk" and not isinstance(k, int):
        raise ValueError("it gives no k")
    return architecture, k


def adopt(folder: Path) -> Adopted | None:
    """The model in a folder that SAELens or `export` wrote, if this is one."""
    if not (folder / CONFIG).is_file():
        return None
    config = files.read_json(folder / CONFIG)
    with reporting_damage(folder / WEIGHTS, safetensors.SafetensorError):
        found = {
            n: t.astype("f4") for n, t in safetensors.numpy.load_file(folder / WEIGHTS).items()
        }
    try:
        if not isinstance(config, dict):
            raise ValueError(f"{CONFIG} holds no settings")
        architecture, k = _architecture(config, set(found))
        inputs, hidden = (found[name].size if name in found else 0 for name in ("b_dec", "b_enc"))
        shapes = {"W_enc": (inputs, hidden), "W_dec": (hidden, inputs), "b_dec": (inputs,)}
        shapes |= dict.fromkeys(["b_enc", *["threshold"] * (architecture == "jumprelu")], (hidden,))
        for name, shape in shapes.items():
            if name not in found or found[name].shape != shape:
                raise ValueError(f"it has no {name} of shape {shape}")
    except ValueError as error:
        raise UsageError(f"The SAELens model in {folder} cannot be opened: {error}.") from None
    gain = np.ones(hidden, np.float32)
    if architecture == "topk" and config.get("rescale_acts_by_decoder_norm"):
        gain = np.linalg.norm(found["W_dec"], axis=1)
    encoder = {"kernel": found["W_enc"] * gain, "bias": found["b_enc"] * gain}
    encoder |= {"threshold": found["threshold"]} if architecture == "jumprelu" else {}
    offset = found["b_dec"] * bool(config.get("apply_b_dec_to_input", True))
    directions = found["W_dec"] / np.where(gain > 0, gain, 1)[:, None]
    params = {
        "encoder": encoder,
        "decoder": {"kernel": directions, "bias": found["b_dec"] - offset},
    }
    values = {"learner": _LEARNERS[architecture], "hidden": hidden, "active": k or 1}
    settings = LearnSettings.of(values | {"tied": False, "revival": 0.0, "scale": "shared"})
    weights = Weights(cast(Params, params), Scaling(offset.astype("f8"), np.array(1.0)))
    return Adopted(settings, weights, (TableSchema.numbered(inputs),))
