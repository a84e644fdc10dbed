"""A view's schema turns inputs into features. It is fitted in training and saved with a model."""

from collections.abc import Mapping
from typing import Any

from sae_jax.data.schemas.adjustment import Adjustment
from sae_jax.data.schemas.image import ImageSchema
from sae_jax.data.schemas.table import Column, TableSchema
from sae_jax.data.schemas.table import JoinedSchema as JoinedSchema

Schema = TableSchema | ImageSchema


def schema_from_json(content: Mapping[str, Any]) -> Schema:
    fields = {name: value for name, value in content.items() if name != "kind"}
    if content["kind"] == "image":
        return ImageSchema(tuple(fields.pop("image")), **fields)
    if content["kind"] == "joined":
        views = {name: schema_from_json(view) for name, view in fields["views"]}
        return JoinedSchema.of(views, takes_any=True)  # type: ignore[arg-type]
    if fields.get("adjustment"):
        fields["adjustment"] = Adjustment.from_json(fields["adjustment"])
    columns = [Column(**column) for column in fields.pop("columns")]
    return TableSchema(tuple(c._replace(levels=tuple(c.levels)) for c in columns), **fields)
