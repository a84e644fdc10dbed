"""`sae_jax.Model` and `sae_jax.load`: a trained model, with its own preprocessing."""

import dataclasses
import functools
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sae_jax.data import Data, Dataset, JoinedSchema, Schema, TableSchema, schema_from_json
from sae_jax.data.harvested import Origin
from sae_jax.data.lazy import Array
from sae_jax.data.schemas.adjustment import Sheet
from sae_jax.data.spelling import listed
from sae_jax.errors import UsageError
from sae_jax.kernels.compiler import in_x64
from sae_jax.settings import Registry, Settings
from sae_jax.settings.components import Plugin, plug_in
from sae_jax.settings.spec import declared_settings
from sae_jax.storage import files, trees
from sae_jax.storage.records import Code, ModelRecord
from sae_jax.storage.runs import RunFolder, local_model, read_model
from sae_jax.studies import SUMMARIES, study_named
from sae_jax.studies.predictor import Predictor, warn_if_far
from sae_jax.studies.study import AnyStudy, TrialResult


def plugin_digests(settings: Settings) -> Code:
    """A digest of the code of each plug-in that the settings choose, keyed by "SETTING NAME"."""
    found = {}
    for name, spec in declared_settings(type(settings)).items():
        if isinstance(spec.among, Registry) and (code := spec.among.code(getattr(settings, name))):
            found[f"{name} {getattr(settings, name)}"] = code
    return found


def _flatten_sequences(x: Data, schema: Schema) -> tuple[Data, tuple[int, ...]]:
    """Flatten (sequences, tokens, inputs) to rows, and return the leading shape too, if any."""
    shape = tuple(getattr(x, "shape", ()))
    if isinstance(schema, TableSchema) and len(shape) > 2 and shape[-1:] == schema.shape:
        return np.asarray(x).reshape(-1, shape[-1]), shape[:-1]
    return x, ()


@dataclasses.dataclass(frozen=True)
class Model:
    """A trained model, from `load`, `Run.model` or an estimator's `model_`.

    It does its own preprocessing, so it takes examples in the form of its training data. A data
    frame's columns are matched by name.

    Attributes:
        study: The name of the study that trained it.
        settings: Its settings as attributes, with every `auto` filled in.
        weights: Its parameters, as a tree of NumPy arrays.
        schemas: For each view, how raw examples are converted to numbers.
        classes: A classifier's labels, in the order of its scores. Otherwise it is empty.
        x64: Whether it computes in float64.
        origin: The network and the hook that its rows were harvested from, as far as known.
        views: The names of the views that it was trained on.
        has_training_statistics: False for a model from another library, whose files do not describe
            its training rows.
    """

    study: str
    settings: Settings
    weights: trees.Tree = dataclasses.field(repr=False)
    schemas: Sequence[Schema] = dataclasses.field(repr=False)
    classes: list[str | int | bool] = dataclasses.field(default_factory=list)
    x64: bool = False
    origin: Origin = dataclasses.field(default_factory=Origin, repr=False)
    views: Sequence[str] = ()
    has_training_statistics: bool = dataclasses.field(default=True, repr=False)
    predictor: Predictor = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        predictor = study_named(self.study).restore(self.settings, self.weights, self.schemas)
        object.__setattr__(self, "predictor", predictor)

    @classmethod
    def trained(
        cls, study: AnyStudy, settings: Settings, result: TrialResult, data: Dataset
    ) -> Model:
        """The model in the result of a study's final task."""
        settings = study.final_settings(settings, result)
        return cls(
            study.name,
            settings,
            trees.plain(result.weights),
            data.schemas,
            classes=[*data.classes] if study.classifies else [],
            x64=in_x64(),
            origin=study.origin(settings, data),
            views=[*data.train.views],
        )

    @property
    def record(self) -> ModelRecord:
        """The content of model.json."""
        return ModelRecord(
            study=self.study,
            settings=self.settings.values,
            classes=self.classes,
            schemas=[schema.to_json() for schema in self.schemas],
            plugins=plugin_digests(self.settings),
            x64=self.x64,
            origin=self.origin,
            views=[*self.views],
        )

    @property
    def predicts(self) -> bool:
        """Whether `predict` is available. A `correlate` model gives only features."""
        return study_named(self.study).predicts

    @property
    def target(self) -> Schema | None:
        """The schema of the second view, if the model predicts that from the first."""
        has_one = self.predicts and len(self.schemas) > 1 and not self.predictor.joins_views
        return self.schemas[1] if has_one else None

    @property
    def dictionary(self) -> np.ndarray:
        """A `learn` model's decoder directions, as (hidden, outputs) in the data's units."""
        if (directions := self.predictor.dictionary) is None:
            raise AttributeError(f"A {self.study} model has no dictionary.")
        return directions

    def export(self, folder: str | os.PathLike[str], to: str = "saelens") -> list[Path]:
        """Write a `learn` model in the format of another library.

        Args:
            folder: The folder to write to.
            to: "saelens" or "circuit-tracer".

        Returns:
            The paths of the files.

        Raises:
            UsageError: If the library cannot load such a model, or if a file that another program
                wrote would be overwritten.
        """
        contents = study_named(self.study).export(self.settings, self.predictor, self.origin, to)
        if (target := files.local_path(folder)).exists() and not target.is_dir():
            raise UsageError(f"{folder} is a file. Name a folder to export to.")
        paths = [target / name for name in contents]
        for path in paths:
            files.refuse_foreign(path)
        for path in paths:
            with files.output_file(path) as scratch:
                scratch.write_bytes(contents[path.name])
        return paths

    def units(self, text: str) -> list[tuple[str, dict[int, float]]]:
        """Find the units that fire on a new text, for a model of harvested activations.

        Args:
            text: The text to run through the network that the training rows came from.

        Returns:
            A pair for each token, or one for the whole text if the rows were pooled. It holds the
                token and a dict from unit to activation, with the largest in magnitude first.

        Raises:
            UsageError: If the model's rows were not harvested from text.
        """
        from sae_jax.harvesting import process, remote

        origins = self.origin.get("views", {"": self.origin})
        if not all(own.get("model_name") and own.get("hook_name") for own in origins.values()):
            raise UsageError("This model's rows were not harvested, so it knows of no network.")
        if any(own.get("of_images") for own in origins.values()):
            raise UsageError("This model's rows were harvested from images, and not from text.")
        views = {}
        for name, origin in origins.items():
            tokens, views[name] = process.call(remote.rows_of_text, origin, text)
        rows = views if self.predictor.joins_views else views[""]
        found = []
        for token, codes in zip(tokens, self.features(rows), strict=True):
            order = np.argsort(-np.abs(codes), kind="stable")[: np.count_nonzero(codes)]
            found.append((token, dict(zip(order.tolist(), codes[order].tolist(), strict=True))))
        return found

    def view_number(self, view: int | str) -> int:
        """The index of a view that the model encodes, given its name or its number."""
        count = len(self.schemas) if study_named(self.study).encodes_each_view else 1
        names = [*self.views][:count] if count > 1 else []
        for known in (names, [*range(count)], [*map(str, range(count))]):
            if view in known:
                return known.index(view)  # type: ignore[arg-type]
        have = f"the views {listed(names or ['0', '1'])}" if count > 1 else "one view"
        raise UsageError(f"A {self.study} model has features of {have} only.")

    def schema(self, view: int = 0) -> Schema:
        """Get the schema that converts a view's raw examples to numbers.

        Args:
            view: The view's number.

        Returns:
            A schema, whose `convert(x)` gives the array that `encode` takes.
        """
        own = self.schemas[self.view_number(view)]
        return self._joined_schema if self.predictor.joins_views else own

    @functools.cached_property
    def _joined_schema(self) -> JoinedSchema:
        return JoinedSchema.of(dict(zip(self.views, self.schemas, strict=True)))  # type: ignore[arg-type]

    def check_range(self, examples: Array, view: int = 0, ids: Array | None = None) -> None:
        """Warn if converted examples are far from those that the model was trained on."""
        schema = self.schema(view)
        if self.has_training_statistics and isinstance(schema, TableSchema) and len(examples):
            warn_if_far(examples, ids, schema, self.predictor.encoder(view).scaling)

    def _apply(
        self,
        x: Data,
        view: int,
        function: Callable[[np.ndarray], np.ndarray],
        confounds: Data | None,
    ) -> np.ndarray:
        """Convert raw examples and apply `function`. Sequences keep their leading shape."""
        if isinstance(schema := self.schema(view), JoinedSchema):
            given: Mapping[str, Data] = schema.in_order(x)  # type: ignore[arg-type]
            flat = {name: _flatten_sequences(given[name], schema.views[name]) for name in given}
            x, batch = {n: rows for n, (rows, _) in flat.items()}, next(iter(flat.values()))[1]
        else:
            x, batch = _flatten_sequences(x, schema)
        self.check_range(examples := schema.convert(x, confounds), view)
        with jax.enable_x64(self.x64):
            results = function(examples)
        return results.reshape(*batch, *results.shape[1:]) if batch else results

    def features(
        self, x: Data, view: int | str = 0, *, confounds: Data | None = None
    ) -> np.ndarray:
        """Compute the learnt representation of some examples.

        Args:
            x: Examples in the form of the training data: an array or a data frame.
                A model that reads several views takes a mapping of them. Rows may come as
                (sequences, tokens, inputs), and the result then keeps the first two axes.
            view: For a `correlate` model, the name or number of the view that `x` is.
            confounds: For a model that removes confounds, those columns for the same rows, as a
                data frame or a mapping. They are not needed if `x` has them.

        Returns:
            An array of shape (n, features).

        Raises:
            UsageError: If `x` does not have the form of the training data.
        """
        number = self.view_number(view)
        return self._apply(x, number, lambda rows: self.predictor.features(rows, number), confounds)

    def encode(self, x: ArrayLike | Mapping[str, ArrayLike], view: int | str = 0) -> jax.Array:
        """Compute `features` as a pure JAX function, for use under `jit`, `grad` and `vmap`.

        Args:
            x: One example or any batch of them, as floats in the training data's units: 0 to 255
                for images of bytes, and for a table, what `schema().convert` gives. A crosscoder
                also takes a mapping of its views.
            view: For a `correlate` model, the name or number of the view that `x` is.

        Returns:
            The features, with the batch axes of `x`.

        Raises:
            UsageError: If the last axes of `x` are not the shape of an example.
        """
        schema = self.schema(view := self.view_number(view))
        if isinstance(schema, JoinedSchema) and isinstance(x, Mapping):
            x = jnp.concatenate([*map(jnp.asarray, schema.in_order(x).values())], axis=-1)
        x, shape = jnp.asarray(x, float), schema.shape
        # A grey image may come without its channel axis.
        for form in (shape, shape[:2]) if shape[2:] == (1,) else (shape,):
            if x.shape[-len(form) :] == form:
                features = self.predictor.encode(x.reshape(-1, *shape), view)
                return features.reshape(*x.shape[: -len(form)], features.shape[-1])
        raise UsageError(
            f"This model encodes examples of shape {shape}, but x has shape {x.shape}."
        )

    def scores(self, x: Data, *, confounds: Data | None = None) -> np.ndarray:
        """Compute a classifier's score for each class. The largest is the prediction.

        Args:
            x: Examples, as for `predict`.
            confounds: The confounds of the same rows, as for `features`.

        Returns:
            An array of shape (n, classes), in the order of `classes`.

        Raises:
            UsageError: If the model is not a classifier.
        """
        if not self.classes:
            raise UsageError(f"A {self.study} model has no classes to score.")
        return self._apply(x, 0, self.predictor.outputs, confounds)

    def probabilities(self, x: Data, *, confounds: Data | None = None) -> np.ndarray:
        """Compute a classifier's probability of each class.

        Those of a `features` model come from its SVM's scores, and are rough.

        Args:
            x: Examples, as for `predict`.
            confounds: The confounds of the same rows, as for `features`.

        Returns:
            An array of shape (n, classes), in the order of `classes`.

        Raises:
            UsageError: If the model is not a classifier.
        """
        scores = self.scores(x, confounds=confounds)
        rows = scores.reshape(-1, len(self.classes))
        return self.predictor.probabilities(rows).reshape(scores.shape)

    def predict(
        self, x: Data, *, confounds: Data | None = None
    ) -> np.ndarray | dict[str, np.ndarray]:
        """Predict the labels, the second view or the reconstruction of some examples.

        Args:
            x: Examples, as for `features`. A classifier of several views takes a mapping of any of
                them, and a crosscoder needs them all.
            confounds: The confounds of the same rows, as for `features`.

        Returns:
            The labels for a classifier, the second view in its own units for `map` (with pixels
                from 0 to 1), or the reconstruction for `learn`. A crosscoder gives a dict of views.

        Raises:
            UsageError: For a `correlate` model, which gives only features.
        """
        if not self.predicts:
            raise UsageError(f"A {self.study} model gives features, not predictions.")
        sheet: Sheet = {}
        if isinstance(schema := self.schema(), TableSchema) and self.target:
            sheet = schema.confound_columns(x, confounds)
        found = self._apply(
            x, 0, lambda rows: self.to_predictions(self.predictor.outputs(rows), sheet), confounds
        )
        return self._joined_schema.apart(found) if self.predictor.joins_views else found

    def to_predictions(self, outputs: np.ndarray, sheet: Sheet) -> np.ndarray:
        """Turn outputs into labels, or add the effect of the confounds in `sheet` to a target."""
        if isinstance(target := self.target, TableSchema) and target.adjustment:
            return target.adjustment.with_confounds(outputs, sheet)
        return np.asarray(self.classes)[outputs.argmax(axis=1)] if self.classes else outputs


def _import_model(folder: Path) -> Model | None:
    """The model that another library saved in `folder`, if some study can read it."""
    for study in map(study_named, SUMMARIES):
        if found := study.adopt(folder):
            settings, weights, schemas, origin = found
            tree = trees.plain(weights)
            return Model(
                study.name, settings, tree, schemas, origin=origin, has_training_statistics=False
            )
    return None


def load(
    path: str | os.PathLike[str],
    plugins: Plugin | Iterable[Plugin] = (),
    *,
    trial: int | None = None,
) -> Model:
    """Load a saved model.

    Args:
        path: A run's folder, which gives its selected model, or one model's folder, such as
            `RUN/models/best`. It may be a bucket address. A dictionary that SAELens, sparsify or
            Gemma Scope saved opens as a `learn` model.
        plugins: The classes of your own that the model uses, or the files that define them.
            Nothing that the model's files name is ever imported by itself.
        trial: The number of a run's trial, to load in place of the selected one.

    Returns:
        The model.

    Raises:
        UsageError: If `path` holds no model, or if a plug-in that it needs is not given.
    """
    if trial is not None:
        if not (run := RunFolder(path)).started or not run.finished([trial]):
            raise UsageError(f"{path} is not a run with a finished trial {trial}.")
        path = run.trial_path(trial)
    if not (stored := read_model(folder := local_model(path))):
        if imported := _import_model(folder):
            return imported
        raise UsageError(f"{path} holds no model. Name a folder such as RUN/models/best.")
    record, weights = stored
    study = study_named(record["study"])
    plug_in(plugins)
    for plugin in record["plugins"]:
        setting, _, name = plugin.partition(" ")
        if name not in study.settings.spec(setting).choices:
            raise UsageError(
                f"{path} needs the plug-in {setting} {name!r}. Give the file that defines it, as "
                "--plugin=FILE.py on the command line or plugins=[...] in Python."
            )
    settings = study.settings.of(record["settings"])
    for plugin, code in plugin_digests(settings).items():
        if not code.startswith(record["plugins"][plugin]):  # Older models hold a shorter digest.
            warnings.warn(f"The {plugin} has changed since {path} was trained.", stacklevel=2)
    return Model(
        study.name,
        settings,
        weights,
        [schema_from_json(schema) for schema in record["schemas"]],
        classes=record["classes"],
        x64=record["x64"],
        origin=record.get("origin", {}),
        views=record.get("views", ()),
    )
