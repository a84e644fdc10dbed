"""What a reader is asked for, and what it returns before any shuffle or split."""

import dataclasses
from typing import Any, Literal

import numpy as np


@dataclasses.dataclass(frozen=True)
class Request:
    """How to read. Each reader uses the fields that apply to its form."""

    purpose: Literal["labelled", "paired", "inputs"]
    label: str | None = None
    decimal: str | None = None
    image_size: tuple[int, int] | None = None
    second_view: bool = False
    trained: dict[str, Any] = dataclasses.field(default_factory=dict)
    """The `Dataset.reading` of the model that the inputs are for."""


@dataclasses.dataclass
class Contents:
    """Every example in the input's own order: train, then validation, then test.

    One array holds them all and belongs to the caller, who may reorder it in place and hand
    out the splits as views.
    """

    x: np.ndarray
    y: np.ndarray | None = None
    """Labels or a second view, as the input has them."""
    validation_size: int = 0
    test_size: int = 0
    class_names: tuple[str, ...] | None = None
    """The name of each integer label, where the publisher gives names."""
    kept_order: str | None = None
    """What to call the order if it is to be kept; None asks for the fixed shuffle."""
    files: list[str] | None = None
    reading: dict[str, Any] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
