import gzip
import shutil
import struct

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from sae_jax.data import Source, load_labelled, load_paired, read_inputs
from sae_jax.errors import UsageError


def load(path, **options):
    return load_labelled(Source(str(path)), validation=True, **options)


def test_cifar10_keeps_its_order_pixels_and_names(cifar10):
    data = load(cifar10.folder)
    assert_array_equal(data.train.x, cifar10.x[:40])
    assert_array_equal(data.validation.x, cifar10.x[40:50])
    assert_array_equal(data.test.x, cifar10.x[50:])
    assert_array_equal(data.train.y, cifar10.y[:40])
    assert data.classes == tuple("jihgfedcba")
    assert data.description["order"] == "published"
    assert "the last 10 " in data.description["notes"][0]


def test_cifar100_uses_the_fine_labels(cifar100):
    data = load(cifar100.folder)
    assert_array_equal(data.test.x, cifar100.x[50:])
    assert [data.classes[i] for i in data.test.y] == [f"fine{i}" for i in cifar100.y[50:]]


@pytest.mark.parametrize("kind", ["zip", "gztar", "tar"])
@pytest.mark.parametrize("name", ["cifar10", "mnist"])
def test_an_archive_reads_like_its_folder(request, tmp_path, name, kind):
    folder = request.getfixturevalue(name).folder
    archive = shutil.make_archive(tmp_path / "set", kind, tmp_path, folder.name)
    assert load(archive).description["fingerprint"] == load(folder).description["fingerprint"]


def test_the_folder_above_works_unless_it_holds_two_sets(tmp_path, mnist, request):
    assert_array_equal(load(tmp_path).test.x, mnist.x[50:])
    request.getfixturevalue("cifar10")
    with pytest.raises(UsageError, match="several data sets"):
        load(tmp_path)


@pytest.mark.parametrize(
    "rename", [str, lambda n: n[:-3], lambda n: n[:-3].replace("-idx", ".idx")]
)
def test_unzipped_idx_files_under_any_usual_name(mnist, rename):
    for path in list(mnist.folder.iterdir()):
        content = gzip.decompress(path.read_bytes())
        path.unlink()
        path.with_name(rename(path.name)).write_bytes(content)
    data = load(mnist.folder, train_size=7)
    assert_array_equal(data.train.x, mnist.x[:7])
    assert_array_equal(data.validation.y, mnist.y[40:50])


def test_idx_files_sorted_by_class_are_shuffled(mnist):
    labels = struct.pack(">4BI", 0, 0, 8, 1, 50) + np.sort(mnist.y[:50]).tobytes()
    (mnist.folder / "train-labels-idx1-ubyte.gz").write_bytes(labels)
    data = load(mnist.folder, train_size=10)
    assert np.bincount(data.train.y).tolist() == [2] * 5
    assert "sorted by class" in data.description["notes"][0]


def test_halves_of_an_odd_width_and_their_inputs(mnist):
    data = load_paired(Source(str(mnist.folder)))
    assert_array_equal(data.test.x, mnist.x[50:, :, :3])
    assert_array_equal(data.test.y, mnist.x[50:, :, 3:])
    assert_array_equal(read_inputs(str(mnist.folder), data.schemas[0]).x, mnist.x[:, :, :3])


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("cifar10", "data_batch_3.bin"),
        ("cifar10", "batches.meta.txt"),
        ("mnist", "train-images-idx3-ubyte.gz"),
        ("mnist", "t10k-labels-idx1-ubyte.gz"),
    ],
)
def test_a_truncated_file_is_named(request, name, file):
    path = request.getfixturevalue(name).folder / file
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UsageError, match=f"{file}.* truncated"):
        load(path.parent)


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_a_truncated_archive(cifar10, tmp_path, kind):
    archive = shutil.make_archive(tmp_path / "set", kind, cifar10.folder)
    with open(archive, "r+b") as file:
        file.truncate(100_000)
    with pytest.raises(UsageError, match="truncated"):
        load(archive)


@pytest.mark.parametrize(
    ("name", "file"), [("cifar10", "test_batch.bin"), ("mnist", "t10k-labels-idx1-ubyte.gz")]
)
def test_a_missing_file_is_named(request, name, file):
    folder = request.getfixturevalue(name).folder
    (folder / file).unlink()
    with pytest.raises(UsageError, match=f"lacks {file.removesuffix('.gz')}"):
        load(folder)


@pytest.mark.parametrize(
    ("files", "archive"),
    [(["data_batch_1", "test_batch"], "cifar-10-binary"), (["train", "meta"], "cifar-100-binary")],
)
def test_the_pickled_edition_is_refused_by_naming_the_binary_one(tmp_path, files, archive):
    for name in files:
        (tmp_path / name).write_bytes(b"never opened")
    with pytest.raises(UsageError, match=archive):
        load(tmp_path)


def test_a_header_past_the_limit_is_refused_unread(mnist):
    header = struct.pack(">4B3I", 0, 0, 8, 3, 2**31, 6, 7)
    (mnist.folder / "train-images-idx3-ubyte.gz").write_bytes(header)
    with pytest.raises(UsageError, match="limit is 8 GiB"):
        load(mnist.folder)


def test_one_file_points_to_its_folder(cifar10):
    with pytest.raises(UsageError, match="Pass its folder"):
        load(cifar10.folder / "test_batch.bin")
