"""Scientific images: more than 8 bits, several pages or bands, and their range."""

import struct
import zlib

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from PIL import Image

from sae_jax.data import Source, from_arrays, load_labelled, load_paired, read_inputs
from sae_jax.errors import UsageError


@pytest.fixture
def levels(rng):
    return rng.integers(0, 17, (40, 8, 8))


def fitted(x):
    return from_arrays(x, None, paired=False, validation=False).schemas[0]


@pytest.mark.parametrize(
    ("suffix", "dtype", "low", "step"),
    [
        ("png", "u2", 1000, 7),
        ("tif", "u2", 0, 255),
        ("tif", "i1", -100, 10),
        ("tif", "i4", -500, 10),
        ("tif", "f4", -0.25, 1 / 64),
        ("tif", "f8", 0, 1 / 1024),
    ],
)
def test_files_keep_their_values_and_range(tmp_path, levels, suffix, dtype, low, step):
    x = (low + step * levels).astype(dtype)
    for i, image in enumerate(x):
        (path := tmp_path / str(i // 20) / f"{i:02}.{suffix}").parent.mkdir(exist_ok=True)
        tifffile.imwrite(path, image) if suffix == "tif" else Image.fromarray(image).save(path)
    (schema,) = load_labelled(Source(tmp_path), validation=False).schemas
    assert (schema.low, schema.high, schema.bytes) == (low, low + 16 * step, False)
    assert_array_equal(read_inputs(str(tmp_path), fitted(x)).x[..., 0], x)


def test_a_tiff_that_only_pillow_can_unpack(tmp_path, levels):
    image = (levels[0] * 4000).astype("u2")
    Image.fromarray(image).save(tmp_path / "a.tif", compression="tiff_lzw")
    assert_array_equal(read_inputs(str(tmp_path)).x[0, ..., 0], image)


def test_sixteen_bit_colour_keeps_its_low_bytes(tmp_path, rng):
    def chunk(content):
        return (
            struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))
        )

    image = rng.integers(0, 4096, (3, 5, 3)).astype(">u2")
    rows = zlib.compress(b"".join(b"\0" + row.tobytes() for row in image))
    chunks = b"IHDR" + struct.pack(">2I5B", 5, 3, 16, 2, 0, 0, 0), b"IDAT" + rows, b"IEND"
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))
    assert_array_equal(read_inputs(str(tmp_path)).x[0], image)


@pytest.mark.parametrize("layout", ["pages", "planes", "bands", "alpha"])
def test_pages_and_bands_become_channels(tmp_path, levels, layout):
    stack = levels[:4].astype("u1")
    image, options = {
        "pages": (stack, {"photometric": "minisblack"}),
        "planes": (stack, {"photometric": "minisblack", "planarconfig": "separate"}),
        "bands": (np.dstack(stack), {"photometric": "rgb", "extrasamples": [0]}),
        "alpha": (np.dstack(stack), {"photometric": "rgb", "extrasamples": [2]}),
    }[layout]
    tifffile.imwrite(tmp_path / "a.tif", image, **options)
    assert_array_equal(read_inputs(str(tmp_path)).x[0], np.dstack(stack))


def test_mixed_depths_and_animations_are_refused(tmp_path, levels):
    frames = [Image.fromarray(image) for image in levels[:2].astype("u1")]
    frames[0].save(tmp_path / "a.png")
    Image.fromarray(levels[0].astype("u2")).save(tmp_path / "b.png")
    with pytest.raises(UsageError, match=r"b\.png differs .* depth"):
        read_inputs(str(tmp_path))
    frames[0].save(tmp_path / "c.gif", save_all=True, append_images=frames[1:])
    with pytest.raises(UsageError, match="several frames"):
        read_inputs(str(tmp_path / "c.gif"))


def test_hot_pixels_and_no_data_leave_the_range_alone(levels):
    x = 1000.0 + levels
    x[:, :3], x[5, 5, 5], x[6, 6, 6] = -9999, 65535, 40000
    assert (fitted(x).low, fitted(x).high) == (1000, 1016)


def test_bytes_of_zero_and_one_are_not_black(levels):
    schema = fitted(masks := (levels > 8).astype("u1"))
    assert (schema.low, schema.high, schema.bytes) == (0, 1, False)
    assert schema.convert(masks).dtype == np.float32


@pytest.mark.parametrize(
    ("trained", "given"), [(255, 1.0), (255, 65535.0), (1.0, 255), (65535.0, 255), (65535.0, 1.0)]
)
def test_pixels_in_other_units_are_refused(levels, trained, given):
    def scaled(top):
        return (levels / 16 * top).astype("u1" if top == 255 else "f4")

    with pytest.raises(UsageError, match="This model was trained on"):
        fitted(scaled(trained)).convert(scaled(given))


def test_halves_share_a_range_and_cut_whole_images(levels):
    x = levels[:, :, :7] * np.arange(1.0, 8)
    left, right = load_paired(Source(x)).schemas
    assert (left.low, left.high) == (right.low, right.high) == (0, 112)
    assert_array_equal(left.convert(x)[..., 0], x[:, :, :3])
    assert_array_equal(right.convert(x)[..., 0], x[:, :, 3:])
    assert right.convert(x[:0, :, 3:]).shape == (0, 8, 4, 1)


@pytest.mark.parametrize("fault", ["zstd", "12 bits", "damaged"])
def test_a_tiff_that_cannot_be_unpacked_is_named(tmp_path, levels, fault):
    stack = levels[:3].astype("u2")
    options = {"compression": "zlib"} if fault != "12 bits" else {}
    tifffile.imwrite(path := tmp_path / "a.tif", stack, photometric="minisblack", **options)
    with tifffile.TiffFile(path, mode="r+") as tiff:
        for page in tiff.pages:
            if fault == "damaged":
                tiff.filehandle.seek(page.dataoffsets[0])
                tiff.filehandle.write(b"junk")
            else:
                name, value = ("Compression", 50000) if fault == "zstd" else ("BitsPerSample", 12)
                page.tags[name].overwrite(value)
    with pytest.raises(UsageError, match=r"a\.tif cannot be read"):
        read_inputs(str(tmp_path))
