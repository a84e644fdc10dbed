"""Dictionaries in other libraries' files: SAELens's both ways, and sparsify's and Gemma Scope's."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import safetensors.numpy

from sae_jax.data import Source, TableSchema
from sae_jax.data.harvested import Origin
from sae_jax.data.readers import open_file
from sae_jax.data.readers.contents import Request
from sae_jax.errors import UsageError
from sae_jax.models.autoencoder import Params, decoder_of
from sae_jax.models.dictionary import with_scaled_codes
from sae_jax.models.learner import Learner, export_of
from sae_jax.ops.scaling import Scaling
from sae_jax.storage import files
from sae_jax.studies.learn.coder import Coder, Weights
from sae_jax.studies.learn.settings import LearnSettings
from sae_jax.studies.study import Adopted

CONFIG, WEIGHTS = "cfg.json", "sae_weights.safetensors"
_VERSIONS = {"sae_lens_version": "6.0.0", "sae_lens_training_version": None}
"""SAELens reads a folder that names no version by the rules of its old releases."""
_LEARNERS = {
    "standard": "l1_ae",
    "topk": "topk_ae",
    "abstopk": "abs_topk_ae",
    "jumprelu": "jumprelu_ae",
    "gated": "gated_ae",
}
Arrays = dict[str, np.ndarray]


def unit_gains(learner: Learner, params: Params, scaling: Scaling) -> np.ndarray | None:
    """What to multiply each code by, so that its direction has unit length in the data's units.

    None where that would change which units fire, or where the code is not one of SAELens's.
    """
    if (form := export_of(learner)) is None or form.architecture not in _LEARNERS:
        return None
    lengths = np.linalg.norm(np.asarray(decoder_of(params)["kernel"]) * scaling.scale, axis=1)
    if "k" not in form.config:
        return np.where(lengths > 0, lengths, 1)
    are_equal = np.allclose(lengths, typical := np.median(lengths), rtol=1e-3, atol=0)
    return np.full_like(lengths, typical) if are_equal and typical else None


def export(s: LearnSettings, coder: Coder, origin: Origin) -> dict[str, bytes]:
    """Files by name. The scaling of the rows is folded into the weights."""
    learner, (params, scaling, _) = coder.learner.build(), coder.weights
    if (form := export_of(learner)) is None:
        raise UsageError(
            f"SAELens has no autoencoder with the code of {s.learner}. It can load the sparse "
            "learners, and a learner of your own whose `export` names an architecture."
        )
    if scaling.bends:
        raise UsageError(
            "This model compresses the heavy tails of some columns, which SAELens cannot do. "
            "Train one with scale=shared."
        )
    if (gains := unit_gains(learner, params, scaling)) is not None:
        params = with_scaled_codes(params, gains)
    encoder, decoder = params["encoder"], decoder_of(params)
    kernel = np.float64(encoder["kernel"]) / np.reshape(scaling.scale, (-1, 1))
    # SAELens takes b_dec off its input, which spares single precision a large offset.
    centre = np.float32(scaling.offset + decoder.get("bias", 0) * scaling.scale)
    tensors = {
        "W_enc": kernel,
        "b_enc": encoder["bias"] + (centre - scaling.offset) @ kernel,
        "W_dec": decoder["kernel"] * scaling.scale,
        "b_dec": centre,
    }
    tensors |= {name: encoder[name] for name in form.arrays}
    if "log_slope" in tensors:
        tensors["b_gate"], tensors["r_mag"] = tensors.pop("b_enc"), tensors.pop("log_slope")
        tensors["b_mag"] = tensors["b_gate"] * np.exp(tensors["r_mag"]) + tensors.pop("shift")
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
        "metadata": {**origin, **_VERSIONS},
    }
    arrays = {name: np.ascontiguousarray(value, np.float32) for name, value in tensors.items()}
    return {WEIGHTS: safetensors.numpy.save(arrays), CONFIG: files.to_json(config).encode()}


class _Stored(NamedTuple):
    """In SAELens's terms."""

    architecture: str
    arrays: Arrays
    centres: bool
    """Whether `b_dec` is taken off the input."""
    k: object = None
    metadata: Mapping[str, object] = {}


def _config(folder: Path) -> Mapping[str, object]:
    if not (
        (folder / CONFIG).is_file() and isinstance(c := files.read_json(folder / CONFIG), dict)
    ):
        raise ValueError(f"it has no settings in {CONFIG}")
    return c


def _from_saelens(folder: Path, found: Arrays) -> _Stored:
    config = _config(folder)
    architecture, k = str(config.get("architecture", "standard")), config.get("k")
    activation = config.get("activation_fn_str") or config.get("activation_fn") or "relu"
    if activation == "topk" and isinstance(options := config.get("activation_fn_kwargs"), dict):
        architecture, k = "abstopk" if options.get("signed") else "topk", options.get("k")
    elif activation != "relu":
        architecture = str(activation)
    if (normalise := config.get("normalize_activations") or "none") != "none":
        raise ValueError(f"it needs its inputs normalised, by {normalise!r}")
    if "scaling_factor" in found or "finetuning_scaling_factor" in found:
        raise ValueError("it has fine-tuned scaling factors")
    if config.get("rescale_acts_by_decoder_norm") and "topk" in architecture:
        lengths = np.linalg.norm(found["W_dec"], axis=1)
        found |= {name: found[name] * lengths for name in ("W_enc", "b_enc")}
        found["W_dec"] /= np.where(lengths > 0, lengths, 1)[:, None]
    if architecture == "gated":
        found |= {"b_enc": found["b_gate"], "log_slope": found["r_mag"]}
        found["shift"] = found["b_mag"] - found["b_gate"] * np.exp(found["r_mag"])
    # Releases before 6 kept these beside the other settings.
    older = {name: config[name] for name in Origin.__annotations__ if name in config}
    metadata = config.get("metadata")
    centres = bool(config.get("apply_b_dec_to_input", True))
    return _Stored(
        architecture, found, centres, k, metadata if isinstance(metadata, dict) else older
    )


def _from_sparsify(folder: Path, found: Arrays) -> _Stored:
    if (config := _config(folder)).get("transcode") or "W_skip" in found:
        raise ValueError("it is a transcoder, or has a skip path")
    found |= {"W_enc": found["encoder.weight"].T, "b_enc": found["encoder.bias"]}
    kind = "abstopk" if config.get("signed") else str(config.get("activation", "topk"))
    return _Stored(kind, found, True, config.get("k"))


def _from_gemma_scope(_: Path, found: Arrays) -> _Stored:
    if "affine_skip_connection" in found:
        raise ValueError("it is a transcoder")
    return _Stored("jumprelu", {n.replace("w_", "W_"): found[n] for n in found}, False)


_READERS = {
    WEIGHTS: _from_saelens,
    "sae.safetensors": _from_sparsify,
    "params.npz": _from_gemma_scope,
    "params.safetensors": _from_gemma_scope,
}


def _adopted(stored: _Stored) -> Adopted:
    architecture, found, centres, k, metadata = stored
    if architecture not in _LEARNERS:
        raise ValueError(f"its architecture is {architecture!r}, not {', '.join(_LEARNERS)}")
    if "topk" in architecture and not isinstance(k, int):
        raise ValueError("it gives no k")
    inputs, hidden = found["b_dec"].size, found["b_enc"].size
    own = {"jumprelu": ["threshold"], "gated": ["log_slope", "shift"]}.get(architecture, [])
    shapes = {"W_enc": (inputs, hidden), "W_dec": (hidden, inputs), "b_dec": (inputs,)}
    for name, shape in (shapes | dict.fromkeys(["b_enc", *own], (hidden,))).items():
        if found[name].shape != shape or not np.isfinite(found[name]).all():
            raise ValueError(f"its {name} is not finite numbers of shape {shape}")
    offset = found["b_dec"] * centres
    params = {
        "encoder": {"kernel": found["W_enc"], "bias": found["b_enc"]} | {n: found[n] for n in own},
        "decoder": {"kernel": found["W_dec"], "bias": found["b_dec"] - offset},
    }
    values = {"learner": _LEARNERS[architecture], "hidden": hidden, "active": k or 1}
    settings = LearnSettings.of(values | {"tied": False, "revival": 0.0, "scale": "shared"})
    weights = Weights(cast(Params, params), Scaling(offset.astype("f8"), np.array(1.0)))
    origin = {name: value for name, value in metadata.items() if name not in _VERSIONS}
    return Adopted(settings, weights, (TableSchema.numbered(inputs),), cast(Origin, origin))


def adopt(place: Path) -> Adopted | None:
    """The model in such a library's folder, or in its file of weights, if this is one."""
    paths = [place] if place.is_file() else [place / name for name in _READERS]
    if not (path := next((p for p in paths if p.name in _READERS and p.is_file()), None)):
        return None
    arrays = open_file(path, Request(Source(), "inputs"))
    try:
        found = {name: np.asarray(array).astype("f4") for name, array in arrays.items()}
        return _adopted(_READERS[path.name](path.parent, found))
    except (ValueError, KeyError) as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"The dictionary in {place} cannot be opened: {fault}.") from None
