"""Read files of earlier formats as if they had the current one. Nothing on disk changes."""

from pathlib import Path

from sae_jax.errors import UsageError
from sae_jax.storage import files
from sae_jax.storage.records import FORMAT_VERSION, ModelRecord, RunConfig
from sae_jax.storage.trees import Tree

_FORMAT_1_CODE = {"sae-jax": "0.1.0"}
_FORMAT_1_TASK = ("train_size", "labelled", "components")
RESULT_DEFAULTS = {"fold_scores": [], "code": _FORMAT_1_CODE}
"""The keys of result.json that format 1 lacks."""


def read_versioned(path: Path) -> tuple[int, Tree]:
    """The format version and the content of a JSON file. A later format is refused."""
    content = files.read_json(path)
    if not isinstance(content, dict) or not isinstance(content.get("format_version"), int):
        raise UsageError(f"{path} was not written by sae-jax. Name another folder.")
    if (version := content.pop("format_version")) > FORMAT_VERSION:
        raise UsageError(
            f"{path} has format {version}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade sae-jax."
        )
    return version, content


def config_of_format_1(config: Tree) -> RunConfig:
    """Format 1 had one baseline, for the first trial's task, and ranked all trials together."""
    first = config["trials"][0]["settings"]
    for trial in config["trials"]:
        is_alike = all(trial["settings"].get(name) == first.get(name) for name in _FORMAT_1_TASK)
        trial |= {"resolved": trial["settings"], "baselines": {"": "baseline"} if is_alike else {}}
    config["data"]["columns"] = []
    return config | {"task": [], "test_folds": 1, "code": _FORMAT_1_CODE}


def model_of_format_1(record: Tree, weights: Tree) -> tuple[ModelRecord, Tree]:
    settings = record["settings"]
    if record["study"] == "features":
        front, head = weights["filters"], weights["svm"]
        head["scaling"] = {"offset": head.pop("mean"), "scale": head.pop("scale")}
        weights = {"scaling": {"offset": front["offset"], "scale": front["scale"]}, "svm": head}
        if "kernel" in front:
            weights["filters"] = {
                "deviation": front["deviation"],
                "whitening": {"mean": front["mean"], "matrix": front["whitening"]},
                "params": {"encoder": {"kernel": front["kernel"], "bias": front["bias"]}},
            }
    elif record["study"] == "classify":
        weights["network"] = {"layers": weights.pop("layers")}
    elif record["study"] == "correlate":
        for view in weights["views"]:
            view["cca"] = {"mean": view.pop("mean"), "projection": view.pop("projection")}
            if "layers" in view:
                view["network"] = {"layers": view.pop("layers")}
    else:
        for part in filter(None, map(weights.get, ("mapping", "blended"))):
            part["network"] = {"layers": part.pop("layers")}
        weights["blend"] = settings["blend"] if "blended" in weights else 0.0
    upgraded = ModelRecord(
        study=record["study"],
        settings=settings,
        classes=record["classes"],
        schemas=schemas_of_format_1(record),
        plugins={},
        x64=record["x64"],
    )
    return upgraded, weights


def schemas_of_format_1(record: Tree) -> list[Tree]:
    """The schema of each view of a format 1 model, as JSON. It reads inputs as format 1 did."""
    return [
        (_image_schema if len(view["shape"]) == 3 else _table_schema)(view, record["reading"], i)
        for i, view in enumerate(record["views"])
    ]


def _image_schema(view: Tree, reading: Tree, index: int) -> Tree:
    is_half = bool(reading.get("halves"))
    return {
        "kind": "image",
        "image": reading["shape"] if is_half else view["shape"],
        "low": 0.0,
        "high": 255.0 if view["bytes"] else 1.0,
        "bytes": view["bytes"],
        "half": index if is_half else None,
        "resized": bool(reading.get("resized")) and (is_half or index == 0),
        "format_1": True,
    }


def _table_schema(view: Tree, reading: Tree, index: int) -> Tree:
    (width,) = view["shape"]
    names = reading.get("target_columns" if index else "columns")
    # A file without names could have one column more than the model takes: the label.
    label = None if index else reading.get("label_position")
    if label is not None and label > width:
        label = None
    positions = [j for j in range(width + (label is not None)) if j != label]
    return {
        "kind": "table",
        "columns": [
            {"name": names[i] if names else str(j + 1), "position": j}
            for i, j in enumerate(positions)
        ],
        "named": names is not None,
        "file_width": width + (label is not None),
        "label_position": label,
        "decimal": reading.get("decimal"),
    }
