"""The cards are as release 0.1.0 wrote them, and the expected numbers are what it read."""

import json

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from sae_jax.data import read_inputs, schema_from_json
from sae_jax.errors import UsageError
from sae_jax.storage.migrations import schemas_of_format_1


def schemas(*shapes, bytes=False, **reading):
    views = [{"shape": shape, "bytes": bytes} for shape in shapes]
    card = {"views": views, "reading": {"shape": shapes[0]} | reading, "classes": []}
    found = [schema_from_json(view) for view in json.loads(json.dumps(schemas_of_format_1(card)))]
    assert [list(schema.shape) for schema in found] == list(shapes)
    return found


@pytest.mark.parametrize(
    ("reading", "text"),
    [
        ({"columns": ["a", "b"], "label_position": 2}, "B,note,a\n2,x,1\n,,\n4,y,3\n"),
        ({"columns": ["a", "b"], "label_position": 1}, "1,0,2\n3,1,4\n"),
        ({"columns": ["a", "b"], "label_position": 3}, "1,2\n3,4\n"),
        ({"columns": ["rownames", "b"], "label_position": 2}, "rownames,b\n1,2\n3,4\n"),
        ({"label_position": 0}, "7,1,2\n8,3,4\n"),
        ({"label_position": 2}, "1,2,oak\n3,4,elm\n"),
        ({}, "id,p,q,label\n1,1,2,0\n2,3,4,1\n"),
        ({"columns": ["a", "b"], "decimal": "comma"}, "a;b\n1,000;2,000\n3,000;4,000\n"),
    ],
)
def test_tables(csv, reading, text):
    (schema,) = schemas([2], **reading)
    assert read_inputs(csv(text), schema).x.tolist() == [[1, 2], [3, 4]]


def test_a_gap_is_still_refused_and_the_second_view_has_its_names():
    first, second = schemas([2], [1], columns=["a", "b"], target_columns=["price"])
    assert second.names == ["price"]
    with pytest.raises(UsageError, match="no value in column 'b'"):
        first.convert([[1, np.nan]])


def test_a_model_of_bytes_still_takes_sixteen_bit_files_as_bytes(tmp_path):
    Image.fromarray(np.full((2, 3), 100 * 257, np.uint16)).save(tmp_path / "a.png")
    x = read_inputs(str(tmp_path), schemas([2, 3, 1], bytes=True)[0]).x
    assert_array_equal(x, np.full((1, 2, 3, 1), 100, np.uint8), strict=True)


def test_a_model_of_floats_takes_any_range():
    assert schemas([1, 2, 1])[0].convert([[[-5e4, 5e4]]]).ravel().tolist() == [-5e4, 5e4]


def test_resized_halves(npz):
    left, right = schemas(
        [5, 2, 1], [5, 3, 1], bytes=True, shape=[5, 5, 1], halves=True, resized=True
    )
    x = np.arange(64, dtype=np.uint8).reshape(1, 8, 8)
    resized = np.asarray(Image.fromarray(x[0]).resize((5, 5), Image.Resampling.BICUBIC))
    assert_array_equal(read_inputs(npz(x=x), left).x[0, ..., 0], resized[:, :2])
    assert_array_equal(read_inputs(npz(x=x), right).x[0, ..., 0], resized[:, 2:])
