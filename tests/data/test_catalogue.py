"""The tfds routes, against a loopback server."""

import functools
import hashlib
import http.server
import importlib.util
import io
import shutil
import socket
import struct
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import tensorflow_datasets as tfds
from numpy.testing import assert_array_equal
from PIL import Image

from sae_jax.data import UNLABELLED, Source, load_labelled
from sae_jax.errors import UsageError

SIZES = {"train": 30, "test": 6, "extra": 2}


def load(name):
    return load_labelled(Source(name), validation=False)


@pytest.fixture(autouse=True)
def data_dir(tmp_path, monkeypatch):
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    connect = socket.getaddrinfo

    def loopback_only(host, *args, **kwargs):
        assert host == "127.0.0.1", f"contacted {host}"
        return connect(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", loopback_only)
    return tmp_path / "tfds"


@pytest.fixture
def server(tmp_path):
    """Serves `tmp_path`."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield httpd
        httpd.shutdown()


@pytest.fixture
def publish(server, tmp_path, monkeypatch):
    """Points a set's catalogue entry at files on the server."""

    def point(name, files):
        entry = {
            f"http://127.0.0.1:{server.server_port}/{file.relative_to(tmp_path).as_posix()}": (
                tfds.download.checksums.UrlInfo(
                    tfds.core.utils.Size(file.stat().st_size),
                    hashlib.sha256(file.read_bytes()).hexdigest(),
                    file.name,
                )
            )
            for file in files
        }
        monkeypatch.setattr(tfds.builder_cls(name), "url_infos", entry)

    return point


def go_offline(server):
    server.shutdown()
    server.server_close()


class ShadedSquares(tfds.core.GeneratorBasedBuilder):
    """Even shades are one class and odd shades the other. Shade 0 has no label."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        features = {
            "picture": tfds.features.Image(shape=(4, 5, 1)),
            "kind": tfds.features.ClassLabel(names=["even", "odd"]),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {name: self._generate_examples(name) for name in SIZES}

    def _generate_examples(self, split):
        for shade in range(split != "train", SIZES[split] + (split != "train")):
            picture = io.BytesIO()  # tfds needs TensorFlow to encode an array itself.
            Image.new("L", (5, 4), shade).save(picture, "png")
            picture.seek(0)
            yield shade, {"picture": picture, "kind": shade % 2 if shade else -1}


def prepare_as_tfrecords(data_dir, name):
    """What tfds leaves by default, made by reframing since writing it needs TensorFlow."""
    builder = ShadedSquares(data_dir=data_dir / "scratch", file_format="array_record")
    builder.download_and_prepare()
    folder = data_dir / name / "3.0.1"
    folder.mkdir(parents=True)
    for file in Path(builder.data_dir).iterdir():
        if file.suffix in (".json", ".txt"):
            text = file.read_text().replace("array_record", "tfrecord").replace("1.0.0", "3.0.1")
            (folder / file.name).write_text(text.replace(builder.name, name))
    for split in SIZES:
        raw = tfds.decode.DeserializeMethod.RAW_BYTES
        records = builder.as_data_source(split, deserialize_method=raw)
        framed = b"".join(struct.pack("<QI", len(r), 0) + r + bytes(4) for r in records)
        (folder / f"{name}-{split}.tfrecord-00000-of-00001").write_bytes(framed)
    return folder


def check_shaded_squares(data):
    assert data.classes == ("even", "odd")
    assert data.train.x.shape == (30, 4, 5, 1)
    shades = data.train.x[:, 0, 0, 0].astype(int)
    assert_array_equal(data.train.y, np.where(shades == 0, UNLABELLED, shades % 2))
    assert sorted(data.test.x[:, 0, 0, 0]) == [1, 2, 3, 4, 5, 6]
    assert data.description["order"] == "as prepared by tfds"
    assert "These splits are left out: extra." in data.description["notes"]


needs_array_record = pytest.mark.skipif(sys.platform != "linux", reason="tfds has it on Linux only")


def test_the_real_catalogue_lists_the_files_that_the_readers_know(mnist):
    def files(name):
        return {info.filename for info in tfds.builder_cls(name).url_infos.values()}

    assert files("mnist") == files("fashion_mnist") == {p.name for p in mnist.folder.iterdir()}
    assert files("cifar10") == {"cifar-10-binary.tar.gz"}
    assert files("cifar100") == {"cifar-100-binary.tar.gz"}


@pytest.mark.parametrize("name", ["mnist", "fashion_mnist", "cifar10", "cifar100"])
def test_a_download_is_in_published_order_and_then_works_offline(
    request, name, publish, server, tmp_path
):
    published = request.getfixturevalue(name.removeprefix("fashion_"))
    folder = published.folder
    if name.startswith("cifar"):
        publish(name, [Path(shutil.make_archive(tmp_path / name, "gztar", tmp_path, folder.name))])
    else:
        publish(name, folder.iterdir())
    data = load(name)
    assert_array_equal(data.train.x, published.x[:50])
    assert data.description["order"] == "published"
    assert data.description["fingerprint"] == load(str(folder)).description["fingerprint"]
    go_offline(server)
    assert_array_equal(load(f"tfds:{name}").test.x, published.x[50:])


def test_a_wrong_checksum_is_refused_and_not_kept(mnist, publish):
    publish("mnist", mnist.folder.iterdir())
    file = mnist.folder / "t10k-labels-idx1-ubyte.gz"
    content = file.read_bytes()
    file.write_bytes(content[::-1])
    with pytest.raises(UsageError, match="wrong checksum"):
        load("mnist")
    file.write_bytes(content)
    assert_array_equal(load("mnist").test.y, mnist.y[50:])


def test_no_network_is_reported_at_once_with_the_way_round(mnist, publish, server, data_dir):
    publish("mnist", mnist.folder.iterdir())
    go_offline(server)
    start = time.monotonic()
    with pytest.raises(UsageError, match=r"no connection.*--data=PATH.*TFDS_DATA_DIR"):
        load("mnist")
    assert time.monotonic() - start < 4

    shutil.copytree(mnist.folder, data_dir / "downloads" / "manual")
    assert_array_equal(load("mnist").test.y, mnist.y[50:])


def test_a_silent_server_is_not_waited_for(mnist, publish, server, monkeypatch):
    publish("mnist", mnist.folder.iterdir())
    server.shutdown()  # The port still accepts connections.
    monkeypatch.setattr("sae_jax.data.readers.tfds._TIMEOUT_SECONDS", 0.1)
    with pytest.raises(UsageError, match="Cannot download mnist"):
        load("mnist")


@needs_array_record
def test_a_prepared_copy_works_offline_and_records_its_order(data_dir):
    folder = prepare_as_tfrecords(data_dir, "mnist")
    check_shaded_squares(load("mnist"))

    shard = next(folder.glob("*-train.tfrecord*"))
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(UsageError, match="truncated"):
        load("mnist")
    (folder / "dataset_info.json").write_text('{"name": "mn')
    with pytest.raises(UsageError, match="damaged metadata"):
        load("mnist")


@needs_array_record
def test_another_set_is_prepared_once(monkeypatch):
    check_shaded_squares(load("tfds:shaded_squares"))
    monkeypatch.setattr(ShadedSquares, "_split_generators", lambda *_: pytest.fail("again"))
    check_shaded_squares(load("tfds:shaded_squares"))


@needs_array_record
def test_the_data_directory_may_be_a_bucket(bucket, mnist, publish, server, data_dir, monkeypatch):
    publish("mnist", mnist.folder.iterdir())
    go_offline(server)
    bucket.upload(mnist.folder, "tfds/downloads/manual")
    bucket.upload(prepare_as_tfrecords(data_dir, "squares"), "tfds/squares/3.0.1")
    bucket.store.put("tfds/imagenet/1.0.0/huge", b"...")
    monkeypatch.setenv("TFDS_DATA_DIR", f"{bucket.address}/tfds")
    assert_array_equal(load("mnist").test.y, mnist.y[50:])
    check_shaded_squares(load("tfds:squares"))
    assert "huge" not in bucket.downloads


class SizedSquares(ShadedSquares):
    """Each config downloads one file, which is named after it."""

    BUILDER_CONFIGS = [tfds.core.BuilderConfig(name=name) for name in ("small", "large")]

    def _split_generators(self, dl_manager):
        dl_manager.download([u for u in self.url_infos if u.endswith(self.builder_config.name)])
        return super()._split_generators(dl_manager)


@needs_array_record
def test_only_the_chosen_config_counts_towards_the_size_limit(publish, tmp_path, monkeypatch):
    (tmp_path / "large").write_bytes(bytes(20_000))
    (tmp_path / "small").write_bytes(bytes(10))
    publish("sized_squares", [tmp_path / "large", tmp_path / "small"])
    monkeypatch.setattr("sae_jax.data.limits.MAX_ARRAY_BYTES", 10_000)
    check_shaded_squares(load("tfds:sized_squares/small"))
    with pytest.raises(UsageError, match="Use a smaller set"):
        load("tfds:sized_squares/large")


class Masks(tfds.core.GeneratorBasedBuilder):
    """Images of 0 and 1, with two labels and nothing to choose between them."""

    VERSION = tfds.core.Version("1.0.0")

    def _info(self):
        labels = {name: tfds.features.ClassLabel(num_classes=n) for name, n in (("a", 2), ("b", 3))}
        features = {"image": tfds.features.Image(shape=(1, 8, 1)), **labels}
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        for i in range(30):
            image = io.BytesIO()
            Image.fromarray(np.unpackbits(np.uint8([i]))[None]).save(image, "png")
            image.seek(0)
            yield i, {"image": image, "a": i % 2, "b": i % 3}


@needs_array_record
def test_several_labels_need_a_choice_and_masks_keep_their_range():
    with pytest.raises(UsageError, match="--label: a, b"):
        load("tfds:masks")
    data = load_labelled(Source("tfds:masks", label="b"), validation=False)
    assert_array_equal(data.train.y, np.packbits(data.train.x.astype(bool)) % 3)
    assert (data.schemas[0].low, data.schemas[0].high) == (0, 1)


@pytest.mark.skipif(bool(importlib.util.find_spec("tensorflow")), reason="TensorFlow is installed")
def test_a_builder_that_needs_tensorflow_names_the_extra(mnist, publish, monkeypatch):
    publish("kmnist", mnist.folder.iterdir())
    builder = tfds.builder_cls("kmnist")
    monkeypatch.setattr(builder, "URL", next(iter(builder.url_infos)).rpartition("/")[0] + "/")
    with pytest.raises(UsageError, match=r"sae-jax\[tensorflow\]"):
        load("tfds:kmnist")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("no_such_set", "no set named 'no_such_set'"),
        ("penguins", "not an image set"),
        ("emnist/no_such_config", "cannot open"),
        ("", "not a tfds name"),
    ],
)
def test_names_that_cannot_be_read(name, message):
    with pytest.raises(UsageError, match=message):
        load(f"tfds:{name}")
