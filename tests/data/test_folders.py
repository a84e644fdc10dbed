from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import ExifTags, Image

from sae_jax.data import UNLABELLED, Source, load_labelled, load_paired, read_inputs
from sae_jax.data.readers import pixels
from sae_jax.errors import UsageError


def save(path, image, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)


def fill(folder, value, count=10, size=(6, 4), mode="L"):
    for i in range(count):
        image = Image.new(mode, size, value)
        image.putpixel((size[0] - 1, size[1] - 1), 100 + 10 * i)  # No two are copies.
        save(folder / f"{i}.png", image)


def load(path, **options):
    return load_labelled(Source(str(path), **options), validation=True)


def test_class_folders_among_stray_files(tmp_path):
    fill(tmp_path / "car", 10, count=9)
    fill(tmp_path / "train", 20)
    fill(tmp_path / "unlabelled", 30, count=3)
    save(tmp_path / "car" / "more" / "UPPER.PNG", Image.new("L", (6, 4), 10))
    save(tmp_path / "preview.jpg", Image.new("RGB", (50, 50)))
    for litter in ("car/._0.png", "car/Thumbs.db", "README.txt"):
        (tmp_path / litter).write_text("litter")
    (tmp_path / "car" / "loop").symlink_to(tmp_path)

    data = load(tmp_path)
    assert data.classes == ("car", "train")
    assert data.train.x.shape == (16, 4, 6, 1)
    assert_array_equal(data.train.x[:, 0, 0, 0], np.array([10, 20, 30])[data.train.y])
    assert np.count_nonzero(data.train.y == UNLABELLED) == 3
    assert "preview.jpg" in data.description["notes"][0]


def test_split_folders_and_the_order_of_inputs(tmp_path):
    for value, name in enumerate(["Train/a", "Train/b", "val/a", "test/a", "test/b"]):
        fill(tmp_path / name, value, count=2)
    data = load(tmp_path)
    assert data.description["sizes"] == {"train": 4, "validation": 2, "test": 4}
    assert data.test.x[:, 0, 0, 0].tolist() == [3, 3, 4, 4]
    x, _, files, *_ = read_inputs(str(tmp_path), data.schemas[0])
    assert x[:, 0, 0, 0].tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert Path(files[-1]) == tmp_path / "test/b/1.png"


def test_a_test_folder_without_classes_is_unlabelled(tmp_path):
    for name in ("train/a", "train/b", "test"):
        fill(tmp_path / name, 0)
    data = load(tmp_path)
    assert np.count_nonzero(data.train.y == UNLABELLED) == 10
    assert sorted(data.test.y) == [0, 0, 1, 1]


def test_every_mode_becomes_bytes(tmp_path):
    palette = Image.new("P", (3, 2), 1)
    palette.putpalette([0, 0, 0, 9, 8, 7])
    cases = [
        ("png", Image.new("L", (3, 2), 5), [5, 5, 5]),
        ("png", Image.new("1", (3, 2), 1), [255, 255, 255]),
        ("tif", Image.new("RGBA", (3, 2), (4, 5, 6, 255)), [4, 5, 6]),
        ("png", palette, [9, 8, 7]),
        ("gif", palette, [9, 8, 7]),
        ("png", Image.new("RGBA", (3, 2), (1, 2, 3, 255)), [1, 2, 3]),
        ("png", Image.new("RGBA", (3, 2), (1, 2, 3, 0)), [255, 255, 255]),
        ("tif", Image.new("CMYK", (3, 2), (255, 0, 0, 0)), [0, 255, 255]),
    ]
    for i, (suffix, image, _) in enumerate(cases):
        save(tmp_path / f"{i}.{suffix}", image)
    assert read_inputs(str(tmp_path)).x[:, 0, 0].tolist() == [case[2] for case in cases]


@pytest.mark.parametrize("suffix", ["png", "bmp", "gif"])
def test_a_gray_palette_is_gray(tmp_path, suffix):
    image = Image.new("P", (3, 2), 1)
    image.putpalette([0, 0, 0, 9, 9, 9, 4, 4, 4])
    save(tmp_path / f"a.{suffix}", image)
    assert_array_equal(read_inputs(str(tmp_path)).x, np.full((1, 2, 3, 1), 9))


def test_exif_rotation(tmp_path):
    upright = np.arange(6, dtype=np.uint8).reshape(2, 3)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    save(tmp_path / "a.png", Image.fromarray(np.rot90(upright)), exif=exif)
    save(tmp_path / "b.png", Image.fromarray(upright))
    assert_array_equal(read_inputs(str(tmp_path)).x[..., 0], [upright, upright])


def test_mixed_sizes_take_a_given_size(tmp_path):
    fill(tmp_path / "a", 10)
    fill(tmp_path / "b", 200, size=(30, 9))
    data = load(tmp_path, image_size=(5, 7))
    assert data.test.x.shape == (4, 5, 7, 1)
    assert_array_equal(data.test.x[:, 0, 0, 0], np.array([10, 200])[data.test.y])


def test_new_files_are_converted_for_the_model(tmp_path):
    save(tmp_path / "photo.JPG", Image.new("RGB", (400, 300), (90, 90, 90)))
    whole, halves = load_labelled(Source(), validation=False), load_paired(Source())
    x, _, files, *_ = read_inputs(str(tmp_path / "photo.JPG"), whole.schemas[0])
    assert_array_equal(x, np.full((1, 8, 8, 1), 90))
    assert files == [str(tmp_path / "photo.JPG")]
    assert read_inputs(str(tmp_path), halves.schemas[0]).x.shape == (1, 8, 4, 1)

    save(tmp_path / "half.png", Image.fromarray(halves.test.x[0, ..., 0]))
    assert_array_equal(
        read_inputs(str(tmp_path / "half.png"), halves.schemas[0]).x, halves.test.x[:1]
    )


def test_a_flat_folder_gives_halves_but_no_classes(tmp_path):
    fill(tmp_path, 0)
    assert load_paired(Source(str(tmp_path))).test.y.shape == (2, 4, 3, 1)
    with pytest.raises(UsageError, match="class folders"):
        load(tmp_path)


@pytest.mark.parametrize("length", [0, 60])
def test_a_damaged_image_is_named(tmp_path, length):
    path = tmp_path / "bad.png"
    save(path, Image.effect_noise((30, 30), 50))
    path.write_bytes(path.read_bytes()[:length])
    with pytest.raises(UsageError, match=r"bad\.png cannot be read"):
        read_inputs(str(tmp_path))


def test_limits(tmp_path, monkeypatch):
    fill(tmp_path / "a", 0)
    with pytest.raises(UsageError, match="limit is 8 GiB"):
        load(tmp_path, image_size=(50_000,))
    monkeypatch.setattr(pixels, "MAX_IMAGE_PIXELS", 23)
    with pytest.raises(UsageError, match="more than 23 pixels"):
        load(tmp_path)


def test_large_images_keep_their_order_and_turn_to_colour(tmp_path, rng):
    x = rng.integers(256, size=(21, 130, 140, 3), dtype=np.uint8)
    x[:11] = x[:11, :, :, :1]
    for row, image in enumerate(x):
        Image.fromarray(image[..., 0] if row < 11 else image).save(tmp_path / f"{row:02}.png")
    np.testing.assert_array_equal(read_inputs(str(tmp_path)).x, x)


@pytest.mark.parametrize("layout", ["{kind}/{split}", "site/{split}/{kind}", "{split}_set/{kind}"])
def test_split_folders_at_any_depth(tmp_path, layout):
    for value, (split, kind) in enumerate([(s, k) for s in ("train", "test") for k in "ab"]):
        fill(tmp_path / layout.format(split=split, kind=kind), value, count=5)
    data = load(tmp_path)
    assert data.classes == ("a", "b")
    assert data.test.x[:, 0, 0, 0].tolist() == [2] * 5 + [3] * 5


def test_classes_whose_names_hold_the_name_of_a_split(tmp_path):
    for value, name in enumerate(["bullet_train", "cat", "test_tube"]):
        fill(tmp_path / name, value)
    assert load(tmp_path).classes == ("bullet_train", "cat", "test_tube")
