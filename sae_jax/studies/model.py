"""A trained model, with everything it needs to run on new examples."""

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
from sae_jax.ops.compiler import in_x64
from sae_jax.settings import Registry, Settings
from sae_jax.settings.components import Plugin, plug_in
from sae_jax.settings.spec import declared
from sae_jax.storage import files, trees
from sae_jax.storage.models import local_model, read_model
from sae_jax.storage.records import Code, ModelRecord
from sae_jax.storage.runs import RunFolder
from sae_jax.studies import SUMMARIES, study_named
from sae_jax.studies.predictor import Predictor, warn_if_far
from sae_jax.studies.study import AnyStudy, TrialResult


def plugins_of(settings: Settings) -> Code:
    """The user's own components that these settings choose, with a digest of each one's code."""
    found = {}
    for name, spec in declared(type(settings)).items():
        if isinstance(spec.among, Registry) and (code := spec.among.code(getattr(settings, name))):
            found[f"{name} {getattr(settings, name)}"] = code
    return found


def _as_rows(x: Data, schema: Schema) -> tuple[Data, tuple[int, ...]]:
    """Sequences as plain rows, with their (sequences, tokens). Other data stays as it is."""
    shape = tuple(getattr(x, "shape", ()))
    if isinstance(schema, TableSchema) and len(shape) > 2 and shape[-1:] == schema.shape:
        return np.asarray(x).reshape(-1, shape[-1]), shape[:-1]
    return x, ()


@dataclasses.dataclass(frozen=True)
class Model:
    """Takes examples as they were in the training data, and does its own preprocessing."""

    study: str
    settings: Settings
    weights: trees.Tree = dataclasses.field(repr=False)
    classes: list[str | int | bool]
    schemas: Sequence[Schema] = dataclasses.field(repr=False)
    x64: bool
    predictor: Predictor = dataclasses.field(repr=False)
    knows_its_data: bool = dataclasses.field(default=True, repr=False)
    """False for a model from another library, whose files do not describe its training rows."""
    origin: Origin = dataclasses.field(default_factory=Origin, repr=False)
    """The network and the hook that its rows came from, as far as those are known."""
    views: Sequence[str] = ()
    """The names of the views that it was trained on."""

    @classmethod
    def trained(
        cls, study: AnyStudy, settings: Settings, result: TrialResult, data: Dataset
    ) -> Model:
        weights, settings = trees.plain(result.weights), study.settled(settings, result)
        predictor = study.restore(settings, weights, data.schemas)
        origin = study.origin(settings, data)
        known = [*data.classes] * study.classifies, data.schemas, in_x64()
        return cls(
            study.name, settings, weights, *known, predictor, True, origin, [*data.train.views]
        )

    @property
    def card(self) -> ModelRecord:
        return ModelRecord(
            study=self.study,
            settings=self.settings.values,
            classes=self.classes,
            schemas=[schema.to_json() for schema in self.schemas],
            plugins=plugins_of(self.settings),
            x64=self.x64,
            origin=self.origin,
            views=[*self.views],
        )

    @property
    def predicts(self) -> bool:
        return study_named(self.study).predicts

    @property
    def target(self) -> Schema | None:
        """The schema of the view that it predicts from another."""
        has_one = self.predicts and len(self.schemas) > 1 and not self.predictor.joins_views
        return self.schemas[1] if has_one else None

    @property
    def dictionary(self) -> np.ndarray:
        """The decoder's directions (hidden, outputs), in the data's units."""
        if (directions := self.predictor.dictionary) is None:
            raise AttributeError(f"A {self.study} model has no dictionary.")
        return directions

    def export(self, folder: str | os.PathLike[str], to: str = "saelens") -> list[Path]:
        """Write the model as `saelens` or `circuit-tracer` loads it.

        A file that another program wrote is never lost.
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
        """Run a new text through the network that this dictionary's rows were harvested from.

        Returns each token, or for pooled rows the whole text, with the codes of the units that
        fire on it, the largest in size first.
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
        """Of a view that it encodes, given by its name or its number."""
        count = len(self.schemas) if study_named(self.study).encodes_each_view else 1
        names = [*self.views][:count] if count > 1 else []
        for known in (names, [*range(count)], [*map(str, range(count))]):
            if view in known:
                return known.index(view)  # type: ignore[arg-type]
        have = f"the views {listed(names or ['0', '1'])}" if count > 1 else "one view"
        raise UsageError(f"A {self.study} model has features of {have} only.")

    def schema(self, view: int = 0) -> Schema:
        own = self.schemas[self.view_number(view)]
        return self._joined if self.predictor.joins_views else own

    @functools.cached_property
    def _joined(self) -> JoinedSchema:
        return JoinedSchema.of(dict(zip(self.views, self.schemas, strict=True)))  # type: ignore[arg-type]

    def check_range(self, examples: Array, view: int = 0, ids: Array | None = None) -> None:
        """Warns if converted examples are far from those that the model was trained on."""
        if self.knows_its_data and isinstance(schema := self.schema(view), TableSchema):
            warn_if_far(examples, ids, schema, self.predictor.encoder(view).scaling)

    def _on(
        self,
        x: Data,
        view: int,
        function: Callable[[np.ndarray], np.ndarray],
        confounds: Data | None,
    ) -> np.ndarray:
        """Rows may come in sequences, as (sequences, tokens, inputs), and keep that shape."""
        if isinstance(schema := self.schema(view), JoinedSchema):
            each = {n: _as_rows(own, schema.views[n]) for n, own in schema.in_order(x).items()}  # type: ignore[arg-type,var-annotated]
            x, batch = {n: rows for n, (rows, _) in each.items()}, next(iter(each.values()))[1]
        else:
            x, batch = _as_rows(x, schema)
        self.check_range(examples := schema.convert(x, confounds), view)
        with jax.enable_x64(self.x64):
            results = function(examples)
        return results.reshape(*batch, *results.shape[1:]) if batch else results

    def features(
        self, x: Data, view: int | str = 0, *, confounds: Data | None = None
    ) -> np.ndarray:
        """The learnt representation (n, features).

        A crosscoder takes a mapping of its views. A `correlate` model takes any one `view`, by its
        name or its number. A model that removes `confounds` needs those columns for the same rows,
        as a data frame or a mapping, unless `x` has them.
        """
        number = self.view_number(view)
        return self._on(
            x, number, lambda examples: self.predictor.features(examples, number), confounds
        )

    def encode(self, x: ArrayLike | Mapping[str, ArrayLike], view: int | str = 0) -> jax.Array:
        """`features` as a pure JAX function, for `jit`, `grad` and `vmap`.

        `x` is floats in the training data's units (0 to 255 for images of bytes): one example, or
        any batch of them. A table's are the numbers that `schema().convert` gives.
        """
        schema = self.schema(view := self.view_number(view))
        if isinstance(schema, JoinedSchema) and isinstance(x, Mapping):
            x = jnp.concatenate([*map(jnp.asarray, schema.in_order(x).values())], axis=-1)
        x, shape = jnp.asarray(x, float), schema.shape
        for form in (shape, shape[:2]) if shape[2:] == (1,) else (shape,):
            if x.shape[-len(form) :] == form:
                features = self.predictor.encode(x.reshape(-1, *shape), view)
                return features.reshape(*x.shape[: -len(form)], features.shape[-1])
        raise UsageError(
            f"This model encodes examples of shape {shape}, but x has shape {x.shape}."
        )

    def scores(self, x: Data, *, confounds: Data | None = None) -> np.ndarray:
        """A classifier's score (n, classes) for each of `classes`; the largest wins."""
        if not self.classes:
            raise UsageError(f"A {self.study} model has no classes to score.")
        return self._on(x, 0, self.predictor.outputs, confounds)

    def probabilities(self, x: Data, *, confounds: Data | None = None) -> np.ndarray:
        """A classifier's probability (n, classes) of each of `classes`."""
        scores = self.scores(x, confounds=confounds)
        return self.predictor.probabilities(scores.reshape(-1, len(self.classes))).reshape(
            scores.shape
        )

    def predict(
        self, x: Data, *, confounds: Data | None = None
    ) -> np.ndarray | dict[str, np.ndarray]:
        """The labels, the second view (pixels in [0, 1]), or `learn`'s reconstruction.

        A classifier of several views takes a mapping of any of them. A crosscoder takes all of its
        views, and rebuilds each.
        """
        if not self.predicts:
            raise UsageError(f"A {self.study} model gives features, not predictions.")
        schema = self.schema()
        sheet = (
            schema.sheet_in(x, confounds) if isinstance(schema, TableSchema) and self.target else {}
        )
        found = self._on(
            x, 0, lambda rows: self.decide(self.predictor.outputs(rows), sheet), confounds
        )
        return self._joined.apart(found) if self.predictor.joins_views else found

    def decide(self, outputs: np.ndarray, sheet: Sheet) -> np.ndarray:
        """The predictions. A target gets the effect of the confounds in `sheet` back."""
        if isinstance(target := self.target, TableSchema) and target.adjustment:
            return target.adjustment.with_confounds(outputs, sheet)
        return np.asarray(self.classes)[outputs.argmax(axis=1)] if self.classes else outputs


def _adopted(folder: Path) -> Model | None:
    for study in map(study_named, SUMMARIES):
        if found := study.adopt(folder):
            weights = trees.plain(found.weights)
            predictor = study.restore(found.settings, weights, found.schemas)
            known = found.schemas, False, predictor, False, found.origin
            return Model(study.name, found.settings, weights, [], *known)
    return None


def load(
    path: str | os.PathLike[str],
    plugins: Plugin | Iterable[Plugin] = (),
    *,
    trial: int | None = None,
) -> Model:
    """The model in a folder such as `RUN/models/best`; a run's folder gives its selected model,
    or that of `trial`.

    A dictionary that SAELens, sparsify or Gemma Scope saved opens as a model of `learn`.

    A model of your own learner or encoder needs that class, or its file, in `plugins`. Nothing
    that the model's files name is ever imported.
    """
    if trial is not None:
        if not (run := RunFolder(path)).started or not run.finished([trial]):
            raise UsageError(f"{path} is not a run with a finished trial {trial}.")
        path = run.trial_path(trial)
    if not (stored := read_model(folder := local_model(path))):
        if adopted := _adopted(folder):
            return adopted
        raise UsageError(f"{path} holds no model. Name a folder such as RUN/models/best.")
    card, weights = stored
    study = study_named(card["study"])
    plug_in(plugins)
    for part in card["plugins"]:
        setting, _, name = part.partition(" ")
        if name not in study.settings.spec(setting).choices:
            raise UsageError(
                f"{path} needs the plug-in {setting} {name!r}. Give the file that defines it, as "
                "--plugin=FILE.py on the command line or plugins=[...] in Python."
            )
    settings = study.settings.of(card["settings"])
    for part, code in plugins_of(settings).items():
        if not code.startswith(card["plugins"][part]):  # Release 0.2.0 stored a shorter digest.
            warnings.warn(f"The {part} has changed since {path} was trained.", stacklevel=2)
    schemas = [schema_from_json(schema) for schema in card["schemas"]]
    predictor = study.restore(settings, weights, schemas)
    known = card["classes"], schemas, card["x64"], predictor
    return Model(
        study.name, settings, weights, *known, True, card.get("origin", {}), card.get("views", ())
    )
