import io
import time
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sae_jax.data import (
    UNLABELLED,
    Source,
    as_examples,
    limits,
    load_labelled,
    load_paired,
    load_unlabelled,
    read_inputs,
)
from sae_jax.errors import UsageError

LAYOUTS = [
    ((9, 6, 5), "uint8", (9, 6, 5, 1), "uint8"),
    ((9, 6, 5, 3), "int64", (9, 6, 5, 3), "float32"),
    ((9, 6, 5, 8), "float64", (9, 6, 5, 8), "float32"),
    ((9, 3, 6, 5), "uint8", (9, 6, 5, 3), "uint8"),
    ((9, 6, 5), "bool", (9, 6, 5, 1), "float32"),
    ((9, 4), "uint8", (9, 4), "float64"),
    ((9, 4), ">f4", (9, 4), "float32"),
]


def noise(*shape, dtype="uint8"):
    return np.random.default_rng(0).integers(0, 200, shape, dtype=np.uint8).astype(dtype)


@pytest.mark.parametrize(("shape", "dtype", "new_shape", "new_dtype"), LAYOUTS)
def test_as_examples_keeps_the_values(shape, dtype, new_shape, new_dtype):
    array = noise(*shape, dtype=dtype)
    examples = as_examples(array)
    assert (examples.shape, examples.dtype) == (new_shape, new_dtype)
    expected = array.transpose(0, 2, 3, 1) if shape[1] == 3 else array.reshape(new_shape)
    assert_array_equal(examples, expected)
    assert np.shares_memory(as_examples(examples), examples)


@pytest.mark.parametrize(
    "array", [[1, 2], [["a"]], [[1], [2, 3]], np.ones((2, 0)), np.ones((2, 2), complex)]
)
def test_as_examples_refuses_what_is_not_examples(array):
    with pytest.raises(UsageError, match="The examples"):
        as_examples(array)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(("shape", "dtype"), [layout[:2] for layout in LAYOUTS])
def test_files_read_like_arrays_in_memory(tmp_path, shape, dtype, order):
    array = np.asarray(noise(*shape, dtype=dtype), order=order)
    np.save(tmp_path / "x.npy", array)
    np.savez_compressed(tmp_path / "x.npz", x_test=array[6:], x_train=array[:6])
    for name in ("x.npy", "x.npz"):
        x, _, files, *_ = read_inputs(str(tmp_path / name))
        assert_array_equal(x, as_examples(array), strict=True)
        assert files is None


@pytest.mark.parametrize(
    "encode", [lambda y: y[:, None], lambda y: np.eye(3)[y], lambda y: y.astype(float)]
)
def test_given_splits_are_kept_however_labels_are_saved(npz, encode):
    x, y = noise(30, 4, 4), np.arange(30) % 3
    arrays = {}
    for split, rows in {"train": slice(20), "val": slice(20, 23), "test": slice(23, 30)}.items():
        arrays |= {f"x_{split}": x[rows], f"y_{split}": encode(y[rows])}
    data = load_labelled(Source(npz(**arrays)), validation=True)
    assert_array_equal(data.validation.x[..., 0], x[20:23])
    assert_array_equal(data.test.y, y[23:])
    assert repr(data.classes) == "(0, 1, 2)"
    assert data.description["notes"] == []
    assert load_paired(Source(npz(**arrays))).test.y.shape == (7, 4, 2, 1)


def test_two_matrices_stay_paired_from_one_file_or_two(npz, tmp_path):
    x = noise(40, 5, dtype=float)
    y = 1000.5 * x[:, :2]
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", y)
    one = load_paired(Source(npz(x=x, y=y)), train_size=20)
    two = load_paired(Source(str(tmp_path / "x.npy"), str(tmp_path / "y.npy")))
    assert_array_equal(one.train.y, 1000.5 * one.train.x[:, :2])
    assert_array_equal(one.train.x, two.train.x[:20])
    assert one.description["fingerprint"] == two.description["fingerprint"]
    assert one.classes == ()

    np.save(tmp_path / "y.npy", y[1:, 0])
    with pytest.raises(UsageError, match="40 examples but 39"):
        load_paired(Source(str(tmp_path / "x.npy"), str(tmp_path / "y.npy")))
    with pytest.raises(UsageError, match="one view"):
        load_paired(Source(str(tmp_path / "x.npy")))


def test_arrays_are_resized_for_a_model_only_if_its_training_data_was(npz):
    path = npz(x=np.full((20, 8, 8, 2), -3.5), y=np.arange(20) % 2)
    resized = load_labelled(Source(path, image_size=(4, 6)), validation=False)
    assert_array_equal(resized.test.x, np.full((4, 4, 6, 2), -3.5))
    assert read_inputs(path, resized.schemas[0]).x.shape == (20, 4, 6, 2)
    plain = load_labelled(Source(path), validation=False)
    with pytest.raises(UsageError, match=r"shape \(n, 8, 8, 2\)"):
        read_inputs(npz(x=noise(2, 5, 5)), plain.schemas[0])


def test_left_halves_pass_uncut(npz):
    data = load_paired(Source(image_size=(6,)))
    assert_array_equal(read_inputs(npz(x=data.test.x), data.schemas[0]).x, data.test.x)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": noise(9, 2)}, "holds images. Name its arrays x and y"),
        ({"x": noise(9, 2)}, "no labels"),
        ({"x": noise(9, 2), "y": np.arange(8)}, "row counts"),
        ({"x": noise(2, 2), "y": np.array(["a", None])}, "pickle"),
        ({"x": np.array([[0], [np.inf]]), "y": [0, 1]}, "infinity in example 1"),
        ({"x": noise(2, 2), "y": [0, 1], "x_test": noise(2, 2)}, "no y_test"),
        ({"x_train": noise(2, 5, 5), "x_test": noise(2, 5, 5) / 255}, "Save every split alike"),
        ({"x": noise(2, 2), "x_train": noise(2, 2)}, "both x and x_train"),
        ({"x": noise(2, 2), "y": [0, 1], "groups": [0]}, "rows of groups"),
    ],
)
def test_bad_npz_files(npz, arrays, message):
    with pytest.raises(UsageError, match=message):
        load_labelled(Source(npz(**arrays)), validation=False)


@pytest.mark.parametrize("rows", [10, 10**9])
def test_a_header_without_its_data(tmp_path, rows):
    with (tmp_path / "x.npy").open("wb") as file:
        header = {"descr": "|u1", "fortran_order": False, "shape": (rows, 32, 32)}
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(UsageError, match=r"truncated|memory"):
        read_inputs(str(tmp_path / "x.npy"))


@pytest.mark.parametrize("delay", [0, 0.02])
def test_loading_and_shuffling_hold_one_copy(npz, monkeypatch, delay):
    """A slow disk or a busy machine has every block read at once, each by its own thread."""

    class SlowFile(io.FileIO):
        def readinto(self, buffer):
            time.sleep(delay)
            return super().readinto(buffer)

    monkeypatch.setattr(Path, "open", lambda path, mode: SlowFile(path))
    x, y = noise(10_000, 32, 32, 3), np.arange(10_000) // 100 % 10
    path = npz(x_train=x[:8000], y_train=y[:8000], x_test=x[8000:], y_test=y[8000:])
    load_labelled(Source(path), validation=True)  # What a first call imports is no copy.
    tracemalloc.start()
    load_labelled(Source(path), validation=True)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.3 * x.nbytes


def test_a_file_past_the_limit_is_refused_unread(npz, monkeypatch):
    np.savez_compressed(path := npz(), x=np.zeros((1000, 1000)))
    monkeypatch.setattr(limits, "MAX_ARRAY_BYTES", 10**6)
    with pytest.raises(UsageError, match="the limit is"):
        read_inputs(path)


def test_x_valid_is_a_validation_split_and_other_arrays_are_named(npz):
    x, y = noise(50, 3), np.arange(50) % 2
    path = npz(x_train=x[:40], y_train=y[:40], x_valid=x[40:], y_valid=y[40:], x_extra=x)
    data = load_labelled(Source(path), validation=True)
    assert_array_equal(data.validation.x, x[40:])
    assert_array_equal(data.validation.ids, np.arange(41, 51))
    assert "These arrays are left out: x_extra." in data.description["notes"]


def test_whole_numbers_beside_images_are_a_target_unless_they_number_classes(npz):
    x, digit = noise(30, 4, 6), np.arange(30) % 3
    ages = load_paired(Source(npz(x=x, y=20 + 5 * digit)))
    assert_array_equal(ages.train.y[:, 0], 20 + 5 * digit[ages.train.ids - 1])
    assert load_paired(Source(npz(x=x, y=digit))).train.y.shape[1:] == (4, 3, 1)
    assert load_paired(Source(npz(x=x, y=digit), label="y")).train.y.shape[1:] == (1,)


def test_arrays_in_memory_read_like_a_file_and_are_left_alone(npz):
    x, y = noise(40, 20, 20), np.arange(40) % 2
    named = {"x_train": x[:30], "y_train": y[:30], "x_test": x[30:], "y_test": y[30:]}
    for data, path in (((x, y), npz("a.npz", x=x, y=y)), (named, npz("b.npz", **named))):
        memory, file = (load_labelled(Source(d), validation=True) for d in (data, path))
        assert_array_equal(memory.train.x, file.train.x)
        assert_array_equal(x, noise(40, 20, 20))


def test_one_view_needs_no_labels(npz):
    data = load_unlabelled(Source(npz(x=noise(50, 3), ids=np.arange(50) * 7)), validation=False)
    assert_array_equal(data.test.x, noise(50, 3)[data.test.ids // 7])
    assert data.test.y.tolist() == [UNLABELLED] * 10
