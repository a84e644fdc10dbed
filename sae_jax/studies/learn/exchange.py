"""Export to SAELens and circuit-tracer, and import from SAELens, sparsify and Gemma Scope."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
import numpy.typing as npt
import safetensors.numpy

from sae_jax.data import Source, TableSchema
from sae_jax.data.harvested import Origin
from sae_jax.data.readers import open_file
from sae_jax.data.readers.raw_view import ReadRequest
from sae_jax.errors import UsageError, flag
from sae_jax.models.autoencoder import Params, decoder_of
from sae_jax.models.dictionary import with_scaled_codes
from sae_jax.models.learner import Export, Learner, export_of
from sae_jax.ops.scaling import Scaling
from sae_jax.storage import files
from sae_jax.studies.learn.coder import Coder, CoderWeights
from sae_jax.studies.learn.settings import RIDGE, LearnSettings
from sae_jax.studies.study import ImportedModel

_CONFIG, _WEIGHTS = "cfg.json", "sae_weights.safetensors"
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
"""The prefix of SAELens's name for a transcoder of each architecture."""
type Arrays = dict[str, np.ndarray]


def unit_gains(learner: Learner, weights: CoderWeights) -> np.ndarray | None:
    """The factor for each code that gives its direction unit length in the data's units.

    Returns None if that would change which units fire, or if SAELens has no such architecture.
    """
    if (form := export_of(learner)) is None or form.architecture not in _LEARNERS:
        return None
    directions = np.asarray(decoder_of(weights.params)["kernel"]) * weights.output_scaling.scale
    lengths = np.linalg.norm(directions, axis=1)
    if "k" not in form.config:
        return np.where(lengths > 0, lengths, 1)
    are_equal = np.allclose(lengths, typical := np.median(lengths), rtol=1e-3, atol=0)
    return np.full_like(lengths, typical) if are_equal and typical else None


def _centring(offset: npt.ArrayLike) -> Scaling:
    return Scaling(np.array(offset, float), np.array(1.0))


def _tensors(s: LearnSettings, coder: Coder) -> tuple[Export, Arrays]:
    """The parameters under SAELens's names, with the scaling of the rows folded in."""
    learner, weights = coder.learner.build(), coder.weights
    form, target = export_of(learner), weights.target
    if form is None or s.learner == RIDGE or (target and form.architecture not in _TRANSCODERS):
        raise UsageError(
            f"SAELens has no {'transcoder' if target else 'autoencoder'} with the code of "
            f"{s.learner}. It can load {'TopK, threshold and L1' if target else 'the sparse'} "
            "learners, and a learner of your own whose `export` names an architecture."
        )
    if weights.scaling.is_compressed:
        raise UsageError(
            "This model compresses the heavy tails of some columns, which SAELens cannot do. "
            "Train one with scale=shared."
        )
    if not coder.joins_views and (gains := unit_gains(learner, weights)) is not None:
        weights = weights._replace(params=with_scaled_codes(weights.params, gains))
    # SAELens subtracts b_dec from an autoencoder's input, so float32 never sees a large offset.
    bias = decoder_of(weights.params).get("bias", 0) * weights.output_scaling.scale
    centre = np.float32(0 if target else weights.scaling.offset + bias)
    params = weights.rescaled(_centring(centre), _centring(0))
    encoder, decoder = params["encoder"], params["decoder"]
    tensors = {"W_enc": encoder["kernel"], "b_enc": encoder["bias"], "W_dec": decoder["kernel"]}
    tensors |= {"b_dec": decoder["bias"]} | {name: encoder[name] for name in form.arrays}
    if "skip" in params:
        tensors["W_skip"] = params["skip"]["kernel"].T
    return form, cast(Arrays, tensors)


def _serialise(tensors: Arrays) -> bytes:
    return safetensors.numpy.save({n: np.ascontiguousarray(t, "f4") for n, t in tensors.items()})


def to_saelens(s: LearnSettings, coder: Coder, origin: Origin) -> dict[str, bytes]:
    """The files, by name. A crosscoder becomes an autoencoder of its views side by side."""
    form, tensors = _tensors(s, coder)
    if "log_slope" in tensors:
        tensors["b_gate"], tensors["r_mag"] = tensors.pop("b_enc"), tensors.pop("log_slope")
        tensors["b_mag"] = tensors["b_gate"] * np.exp(tensors["r_mag"]) + tensors.pop("shift")
    (inputs, hidden), outputs = tensors["W_enc"].shape, coder.tiling.target
    name, skip = form.architecture, "skip_" if "W_skip" in tensors else ""
    config = {
        "architecture": f"{_TRANSCODERS[name]}{skip}transcoder" if outputs else name,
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
    return {_WEIGHTS: _serialise(tensors), _CONFIG: files.to_json(config).encode()}


def to_circuit_tracer(s: LearnSettings, coder: Coder, origin: Origin) -> dict[str, bytes]:
    """One layer of a set of transcoders. The other layers of its model go in the same folder."""
    hooks = f"{origin.get('hook')} {origin.get('target')}"
    if not (match := re.fullmatch(r"(\S*\.(\d+)\.mlp):input \1", hooks)):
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
    yaml = "".join(f"{name}: {json.dumps(value)}\n" for name, value in config.items())
    return {f"layer_{match[2]}.safetensors": _serialise(tensors), "config.yaml": yaml.encode()}


EXPORTERS = {"saelens": to_saelens, "circuit-tracer": to_circuit_tracer}


class _Foreign(NamedTuple):
    """Another library's dictionary, in SAELens's terms."""

    architecture: str
    arrays: Arrays
    centres: bool
    """Whether `b_dec` is subtracted from the input."""
    k: object = None
    metadata: Mapping[str, object] = {}
    has_target: bool = False


def _read_config(folder: Path) -> Mapping[str, object]:
    path = folder / _CONFIG
    if not (path.is_file() and isinstance(config := files.read_json(path), dict)):
        raise ValueError(f"it has no settings in {_CONFIG}")
    return config


def _from_saelens(folder: Path, arrays: Arrays) -> _Foreign:
    config = _read_config(folder)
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
    if "scaling_factor" in arrays or "finetuning_scaling_factor" in arrays:
        raise ValueError("it has fine-tuned scaling factors")
    if config.get("rescale_acts_by_decoder_norm") and "topk" in architecture:
        lengths = np.linalg.norm(arrays["W_dec"], axis=1)
        arrays |= {name: arrays[name] * lengths for name in ("W_enc", "b_enc")}
        arrays["W_dec"] /= np.where(lengths > 0, lengths, 1)[:, None]
    if architecture == "gated":
        arrays |= {"b_enc": arrays["b_gate"], "log_slope": arrays["r_mag"]}
        arrays["shift"] = arrays["b_mag"] - arrays["b_gate"] * np.exp(arrays["r_mag"])
    if not isinstance(metadata := config.get("metadata"), dict):
        # Before SAELens 6, the metadata stood among the other settings.
        metadata = {name: config[name] for name in Origin.__annotations__ if name in config}
    centres = bool(config.get("apply_b_dec_to_input", not has_target))
    return _Foreign(architecture, arrays, centres, k, metadata, has_target)


def _from_sparsify(folder: Path, arrays: Arrays) -> _Foreign:
    config = _read_config(folder)
    if not (has_target := bool(config.get("transcode"))) and "W_skip" in arrays:
        raise ValueError("it is an autoencoder with a skip path")
    arrays |= {"W_enc": arrays["encoder.weight"].T, "b_enc": arrays["encoder.bias"]}
    kind = "abstopk" if config.get("signed") else str(config.get("activation", "topk"))
    return _Foreign(kind, arrays, not has_target, config.get("k"), has_target=has_target)


def _from_gemma_scope(_: Path, arrays: Arrays) -> _Foreign:
    if has_target := "affine_skip_connection" in arrays:
        arrays["W_skip"] = arrays.pop("affine_skip_connection").T
    renamed = {name.replace("w_", "W_"): array for name, array in arrays.items()}
    return _Foreign("jumprelu", renamed, centres=False, has_target=has_target)


_READERS = {
    _WEIGHTS: _from_saelens,
    "sae.safetensors": _from_sparsify,
    "params.npz": _from_gemma_scope,
    "params.safetensors": _from_gemma_scope,
}


def _to_model(foreign: _Foreign) -> ImportedModel:
    architecture, arrays, centres, k, metadata, has_target = foreign
    if architecture not in _LEARNERS:
        raise ValueError(f"its architecture is {architecture!r}, not {', '.join(_LEARNERS)}")
    if "topk" in architecture and not isinstance(k, int):
        raise ValueError("it gives no k")
    outputs, hidden, has_skip = arrays["b_dec"].size, arrays["b_enc"].size, "W_skip" in arrays
    inputs = len(arrays["W_enc"]) if has_target else outputs
    extra = {"jumprelu": ["threshold"], "gated": ["log_slope", "shift"]}.get(architecture, [])
    shapes = {"W_enc": (inputs, hidden), "W_dec": (hidden, outputs), "b_dec": (outputs,)}
    shapes |= {"W_skip": (outputs, inputs)} if has_skip else {}
    for name, shape in (shapes | dict.fromkeys(["b_enc", *extra], (hidden,))).items():
        if arrays[name].shape != shape or not np.isfinite(arrays[name]).all():
            raise ValueError(f"its {name} is not finite numbers of shape {shape}")
    encoder = {"kernel": arrays["W_enc"], "bias": arrays["b_enc"]}
    params = {
        "encoder": encoder | {name: arrays[name] for name in extra},
        "decoder": {"kernel": arrays["W_dec"], "bias": arrays["b_dec"] * (not centres)},
    } | ({"skip": {"kernel": arrays["W_skip"].T}} if has_skip else {})
    values = {"learner": _LEARNERS[architecture], "hidden": hidden, "active": k or 1}
    values |= {"tied": False, "revival": 0.0, "scale": "shared"}
    values |= {"skip": has_skip if has_target else None}
    scaling = _centring(arrays["b_dec"] if centres else np.zeros(inputs))
    target = _centring(np.zeros(outputs)) if has_target else None
    weights = CoderWeights(cast(Params, params), scaling, target=target)
    schemas = [TableSchema.numbered(width) for width in (inputs, outputs)[: 1 + has_target]]
    origin = {name: value for name, value in metadata.items() if name not in _VERSIONS}
    return ImportedModel(LearnSettings.of(values), weights, schemas, cast(Origin, origin))


def import_model(place: Path) -> ImportedModel | None:
    """Read another library's folder or file of weights. Returns None if `place` is neither."""
    paths = [place] if place.is_file() else [place / name for name in _READERS]
    if not (path := next((p for p in paths if p.name in _READERS and p.is_file()), None)):
        return None
    stored = open_file(path, ReadRequest(Source(), "inputs"))
    try:
        arrays = {name: np.asarray(array).astype("f4") for name, array in stored.items()}
        return _to_model(_READERS[path.name](path.parent, arrays))
    except (ValueError, KeyError) as error:
        fault = f"it has no {error}" if isinstance(error, KeyError) else error
        raise UsageError(f"The dictionary in {place} cannot be opened: {fault}.") from None
