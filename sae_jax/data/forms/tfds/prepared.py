"""An image set that tfds has prepared, read without TensorFlow."""

import io
import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds
from google.protobuf.message import DecodeError
from tensorflow_datasets.core import DatasetBuilder, DatasetInfo

from sae_jax.data.forms.contents import Contents, Request
from sae_jax.data.forms.images.pixels import Encoded, decode_all
from sae_jax.data.forms.streams import read_exactly, reporting_damage
from sae_jax.errors import UsageError


def image_key(info: DatasetInfo) -> str:
    if keys := _keys(info, tfds.features.Image, "image"):
        return keys[0]
    raise UsageError(f"tfds:{info.name} is not an image set. Save its numbers as a CSV file.")


def read(builder: DatasetBuilder, request: Request) -> Contents:
    info, image = builder.info, image_key(builder.info)
    label_keys = _keys(info, tfds.features.ClassLabel, "label")
    label = request.source.label or next(iter(label_keys), None)
    is_evident = len(label_keys) < 2 or label in ("label", *(info.supervised_keys or ()))
    if request.purpose == "labelled" and not (is_evident or request.source.label):
        raise UsageError(f"{info.name} has several labels. Pass --label: {', '.join(label_keys)}.")
    if info.features[image].np_dtype == np.float32:  # tfds stores a float's bytes as RGBA.
        raise UsageError(f"{info.name} has floating-point images. Save them in an .npz file.")
    counts = {str(name): split.num_examples for name, split in info.splits.items()}
    training = [name for name in ("train", "unlabelled", "unlabeled") if name in counts]
    held_out = [name for name in ("validation", "test") if name in counts and training]
    used, labels = (training or list(counts)[:1]) + held_out, []  # A lone split has any name.

    def encoded_images() -> Iterator[Encoded]:
        decoders = {image: tfds.decode.SkipDecoding()}  # To be converted like image files.
        for split in used:
            for row, record in enumerate(_records(builder, split)):
                example = info.features.deserialize_example_np(record, decoders=decoders)
                labels.append(int(example[label]) if label in label_keys else -1)
                yield f"{split} image {row} of {info.name}", io.BytesIO(example[image])

    with reporting_damage(builder.data_dir):
        try:
            x = decode_all(encoded_images(), sum(map(counts.__getitem__, used)), info.name, request)
        except (DecodeError, IndexError, RuntimeError, StopIteration) as error:
            raise OSError(error) from error
        if len(labels) < len(x):
            raise EOFError(f"it has {len(labels):,} of its {len(x):,} examples")

    sizes = [counts[name] if name in held_out else 0 for name in ("validation", "test")]
    contents = Contents(x, None, [len(x) - sum(sizes), *sizes], header=label_keys)
    contents.kept_order = "as prepared by tfds"
    contents.notes.append("This copy was prepared by tfds, whose order is not the publisher's.")
    if unused := [name for name in counts if name not in used]:
        contents.notes.append(f"These splits are left out: {', '.join(unused)}.")
    if label in label_keys and request.purpose == "labelled":
        contents.y = np.where(np.array(labels) < 0, np.nan, labels)  # tfds marks no label by -1.
        if (names := info.features[label].names) != [*map(str, range(len(names)))]:
            contents.class_names = tuple(names)
        if len(label_keys) > 1:
            contents.columns.append(f"Label: {label} (--label takes {', '.join(label_keys)})")
    return contents


def _keys(info: DatasetInfo, kind: type, usual: str) -> list[str]:
    """The features of this kind, the likeliest first."""
    features = dict(info.features.items()) if hasattr(info.features, "items") else {}
    supervised = [key for key in info.supervised_keys or () if isinstance(key, str)]
    keys = dict.fromkeys([*supervised, usual, *sorted(features)])
    return [key for key in keys if isinstance(features.get(key), kind)]


def _records(builder: DatasetBuilder, split: str) -> Iterator[bytes]:
    if builder.info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        raw = tfds.decode.DeserializeMethod.RAW_BYTES
        source = builder.as_data_source(split, deserialize_method=raw)
        for start in range(0, len(source), 256):
            yield from source.__getitems__(range(start, min(start + 256, len(source))))
        return
    # tfds reads its default format only through TensorFlow, but the framing is simple:
    # a length, its checksum, the record, and the record's checksum.
    for path in map(Path, builder.info.splits[split].filepaths):
        with path.open("rb") as file:
            while file.tell() < (size := path.stat().st_size):
                length, _ = struct.unpack("<QI", read_exactly(file, 12))
                yield read_exactly(file, min(length, size) + 4)[:length]
