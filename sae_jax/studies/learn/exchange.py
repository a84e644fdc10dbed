"""Dictionaries in other libraries' files.

SAELens's are written and read, circuit-tracer's written, and sparsify's and Gemma Scope's read.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import safetensors.numpy

from sae_jax.data import Source, TableSchema
from sae_jax.data.harvested import Origin
from sae_jax.data.readers import open_file
from sae_jax.data.readers.contents import ReadRequest
from sae_jax.errors import UsageError, flag
from sae_jax.models.autoencoder import Params, decoder_of
from sae_jax.models.dictionary import with_scaled_codes
from sae_jax.models.learner import Export, Learner, export_of
from sae_jax.ops.scaling import Scaling
from sae_jax.storage import files
from sae_jax.studies.learn.coder import Coder, Weights, in_units
from sae_jax.studies.learn.settings import RIDGE, LearnSettings
from sae_jax.studies.study import ImportedModel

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
_TRANSCODERS = {"standard": "", "topk": "topk_", "jumprelu": "jumprelu_"}
"""How SAELens's name for a transcoder with each code begins."""
Arrays = dict[str, np.ndarray]


def unit_gains(learner: Learner, weights: Weights) -> np.ndarray | None:
    """What to multiply each code by, so that its direction has unit length in the data's units.

    None where that would change which units fire, or where the code is not one of SAELens's.
    """
    if (form := export_of(learner)) is None or form.architecture not in _LEARNERS:
        return None
    lengths = np.linalg.norm(
        np.asarray(decoder_of(weights.params)["kernel"]) * weights.outputs.scale, axis=1
    )
    if "k" not in form.config:
        return np.where(lengths > 0, lengths, 1)
    are_equal = np.allclose(lengths, typical := np.median(lengths), rtol=1e-3, atol=0)
    return np.full_like(lengths, typical) if are_equal and typical else None


def _tensors(s: LearnSettings, coder: Coder) -> tuple[Export, Arrays]:
    """By SAELens's names, with the scaling of the rows folded in."""
    learner, weights = coder.learner.build(), coder.weights
    form, kinds = export_of(learner), _TRANSCODERS if weights.target else None
    if form is None or s.learner == RIDGE or (kinds and form.architecture not in kinds):
        raise UsageError(
            f"SAELens has no {'transcoder' if kinds else 'autoencoder'} with the code of "
            f"{s.learner}. It can load {'TopK, threshold and L1' if kinds else 'the sparse'} "
            "learners, and a learner of your own whose `export` names an architecture."
        )
    if weights.scaling.bends:
        raise UsageError(
            "This model compresses the heavy tails of some columns, which SAELens cannot do. "
            "Train one with scale=shared."
        )
    if not coder.joins_views and (gains := unit_gains(learner, weights)) is not None:
        weights = weights._replace(params=with_scaled_codes(weights.params, gains))
    # SAELens takes b_dec off an autoencoder's input, which spares single precision a large offset.
    level = decoder_of(weights.params).get("bias", 0) * weights.outputs.scale
    centre = np.float32(0 if weights.target else weights.scaling.offset + level)
    params = in_units(weights, *(Scaling(np.array(o, float), np.array(1.0)) for o in (centre, 0)))
    encoder, decoder = params["encoder"], params["decoder"]
    tensors = {"W_enc": encoder["kernel"], "b_enc": encoder["bias"], "W_dec": decoder["kernel"]}
    tensors |= {"b_dec": decoder["bias"]} | {name: encoder[name] for name in form.arrays}
    if "skip" in params:
        tensors["W_skip"] = params["skip"]["kernel"].T
    return form, cast(Arrays, tensors)


def _saved(tensors: Arrays) -> bytes:
    arrays = {name: np.ascontiguousarray(value, np.float32) for name, value in tensors.items()}
    return safetensors.numpy.save(arrays)


def to_saelens(s: LearnSettings, coder: Coder, origin: Origin) -> dict[str, bytes]:
    """Files by name. A crosscoder becomes an autoencoder of its views side by side."""
    form, tensors = _tensors(s, coder)
    if "log_slope" in tensors:
        tensors["b_gate"], tensors["r_mag"] = tensors.pop("b_enc"), tensors.pop("log_slope")
        tensors["b_mag"] = tensors["b_gate"] * np.exp(tensors["r_mag"]) + tensors.pop("shift")
    (inputs, hidden), outputs = tensors["W_enc"].shape, coder.tiling.target
    skip = "skip_" * ("W_skip" in tensors)
    config = {
        "architecture": (
            f"{_TRANSCODERS[form.architecture]}{skip}transcoder" if outputs else form.architecture
        ),
        "d_in": inputs,
        "d_sae": hidden,
        **({"d_out": outputs} if outputs else {}),
        **form.config,
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": not outputs,
        "normalize_activations": "none",
        "reshape_activations": "none",
        "metadata": {**({} if coder.joins_views else origin), **_VERSIONS},
    }
    return {WEIGHTS: _saved(tensors), CONFIG: files.to_json(config).encode()}


def to_circuit_tracer(s: LearnSettings, coder: Coder, origin: Origin) -> dict[str, bytes]:
    """One layer of a set of transcoders. The other layers of its model go in the same folder."""
    hooks = f"{origin.get('hook')} {origin.get('target')}"
    if not (found := re.fullmatch(r"(\S*\.(\d+)\.mlp):input \1", hooks)):
        raise UsageError(
            "circuit-tracer takes a transcoder of a layer's MLP. Train one with "
            f"{flag('model')} and, for instance, {flag('target')}=h.2.mlp."
        )
    form, tensors = _tensors(s, coder)
    if form.architecture == "topk":
        raise UsageError(
            "circuit-tracer would read a TopK transcoder's file as a ReLU's, and get other codes. "
            f"Train one with {flag('learner')}=batch_topk_ae or jumprelu_ae."
        )
    tensors["W_enc"] = tensors["W_enc"].T
    if "threshold" in tensors:
        tensors["activation_function.threshold"] = tensors.pop("threshold")
    config = {
        "model_name": origin["model_name"],
        "model_kind": "transcoder_set",
        "feature_input_hook": "mlp.hook_in",
        "feature_output_hook": "mlp.hook_out",
    }
    lines = (f"{name}: {json.dumps(value)}\n" for name, value in config.items())
    return {
        f"layer_{found[2]}.safetensors": _saved(tensors),
        "config.yaml": "".join(lines).encode(),
    }


EXPORTS = {"saelens": to_saelens, "circuit-tracer": to_circuit_tracer}


class _Stored(NamedTuple):
    """In SAELens's terms."""

    architecture: str
    arrays: Arrays
    centres: bool
    """Whether `b_dec` is taken off the input."""
    k: object = None
    metadata: Mapping[str, object] = {}
    has_target: bool = False


def _config(folder: Path) -> Mapping[str, object]:
    if not (
        (folder / CONFIG).is_file() and isinstance(c := files.read_json(folder / CONFIG), dict)
    ):
        raise ValueError(f"it has no settings in {CONFIG}")
    return c


def _from_saelens(folder: Path, found: Arrays) -> _Stored:
    config = _config(folder)
    architecture, k = str(config.get("architecture", "standard")), config.get("k")
    if has_target := architecture.endswith("transcoder"):
        architecture = re.sub("_?(skip_)?transcoder", "", architecture) or "standard"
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
    centres = bool(config.get("apply_b_dec_to_input", not has_target))
    metadata = metadata if isinstance(metadata, dict) else older
    return _Stored(architecture, found, centres, k, metadata, has_target)


def _from_sparsify(folder: Path, found: Arrays) -> _Stored:
    if not (has_target := bool((config := _config(folder)).get("transcode"))) and "W_skip" in found:
        raise ValueError("it is an autoencoder with a skip path")
    found |= {"W_enc": found["encoder.weight"].T, "b_enc": found["encoder.bias"]}
    kind = "abstopk" if config.get("signed") else str(config.get("activation", "topk"))
    return _Stored(kind, found, not has_target, config.get("k"), has_target=has_target)


def _from_gemma_scope(_: Path, found: Arrays) -> _Stored:
    if has_target := "affine_skip_connection" in found:
        found["W_skip"] = found.pop("affine_skip_connection").T
    arrays = {name.replace("w_", "W_"): found[name] for name in found}
    return _Stored("jumprelu", arrays, False, has_target=has_target)


_READERS = {
    WEIGHTS: _from_saelens,
    "sae.safetensors": _from_sparsify,
    "params.npz": _from_gemma_scope,
    "params.safetensors": _from_gemma_scope,
}


def _adopted(stored: _Stored) -> ImportedModel:
    architecture, found, centres, k, metadata, has_target = stored
    if architecture not in _LEARNERS:
        raise ValueError(f"its architecture is {architecture!r}, not {', '.join(_LEARNERS)}")
    if "topk" in architecture and not isinstance(k, int):
        raise ValueError("it gives no k")
    outputs, hidden, skips = found["b_dec"].size, found["b_enc"].size, "W_skip" in found
    inputs = len(found["W_enc"]) if has_target else outputs
    own = {"jumprelu": ["threshold"], "gated": ["log_slope", "shift"]}.get(architecture, [])
    shapes = {"W_enc": (inputs, hidden), "W_dec": (hidden, outputs), "b_dec": (outputs,)}
    shapes |= {"W_skip": (outputs, inputs)} if skips else {}
    for name, shape in (shapes | dict.fromkeys(["b_enc", *own], (hidden,))).items():
        if found[name].shape != shape or not np.isfinite(found[name]).all():
            raise ValueError(f"its {name} is not finite numbers of shape {shape}")
    offset = found["b_dec"] if centres else np.zeros(inputs, "f4")
    params = {
        "encoder": {"kernel": found["W_enc"], "bias": found["b_enc"]} | {n: found[n] for n in own},
        "decoder": {"kernel": found["W_dec"], "bias": found["b_dec"] * (not centres)},
    } | ({"skip": {"kernel": found["W_skip"].T}} if skips else {})
    values = {"learner": _LEARNERS[architecture], "hidden": hidden, "active": k or 1}
    values |= {
        "tied": False,
        "revival": 0.0,
        "scale": "shared",
        "skip": skips if has_target else None,
    }
    scaling, target = (Scaling(o.astype("f8"), np.array(1.0)) for o in (offset, 0 * found["b_dec"]))
    weights = Weights(cast(Params, params), scaling, target=target if has_target else None)
    schemas = [TableSchema.numbered(width) for width in (inputs, outputs)[: 1 + has_target]]
    origin = {name: value for name, value in metadata.items() if name not in _VERSIONS}
    return ImportedModel(LearnSettings.of(values), weights, schemas, cast(Origin, origin))


def adopt(place: Path) -> ImportedModel | None:
    """The model in such a library's folder, or in its file of weights, if this is one."""
    paths = [place] if place.is_file() else [place / name for name in _READERS]
    if not (path := next((p for p in paths if p.name in _READERS and p.is_file()), None)):
        return None
    arrays = open_file(path, ReadRequest(Source(), "inputs"))
    try:
        found = {name: np.asarray(array).astype("f4") for name, array in arrays.items()}
        return _adopted(_READERS[path.name](path.parent, found))
    except (ValueError, KeyError) as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"The dictionary in {place} cannot be opened: {fault}.") from None
