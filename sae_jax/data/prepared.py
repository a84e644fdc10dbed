"""An image set that tfds has prepared, read without TensorFlow."""

import io
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from google.protobuf.message import DecodeError

from sae_jax.data import images
from sae_jax.data.contents import Contents, Request
from sae_jax.data.streams import read_exactly, reporting_damage
from sae_jax.errors import UsageError

_TRAINING_SPLITS = ("train", "unlabelled", "unlabeled")
_RECORD_HEADER = struct.Struct("<QI")  # A TFRecord's length, and the checksum of that length.
_RECORD_CHECKSUM_BYTES = 4


def image_and_label_keys(info: Any) -> tuple[str, str | None]:
    """The features that hold the image and its class. Raises if this is not an image set."""
    features = dict(info.features.items()) if hasattr(info.features, "items") else {}
    supervised = [key for key in info.supervised_keys or () if isinstance(key, str)]

    def find(kind: type, usual: str) -> str | None:
        keys = (*supervised, usual, *sorted(features))
        return next((key for key in keys if isinstance(features.get(key), kind)), None)

    if (image := find(tfds.features.Image, "image")) is None:
        raise UsageError(
            f"tfds:{info.name} is not an image set (it has {', '.join(features)}). "
            "Save the numbers you need as an .npz or CSV file."
        )
    return image, find(tfds.features.ClassLabel, "label")


def read(builder: Any, request: Request) -> Contents:
    info = builder.info
    image_key, label_key = image_and_label_keys(info)
    sizes = {str(name): split.num_examples for name, split in info.splits.items()}
    held_out = [name for name in ("validation", "test") if name in sizes]
    training = [name for name in _TRAINING_SPLITS if name in sizes]
    if not training:  # Some sets have one split, under another name.
        training, held_out = list(sizes)[:1], []
    used = training + held_out

    labels: list[int] = []

    def encoded_images() -> Iterator[images.Encoded]:
        # Left encoded, the images get the same conversions as image files.
        decoders = {image_key: tfds.decode.SkipDecoding()}
        for split in used:
            for row, record in enumerate(_records(builder, split)):
                example = info.features.deserialize_example_np(record, decoders=decoders)
                labels.append(int(example[label_key]) if label_key else -1)
                yield f"{split} image {row} of {info.name}", io.BytesIO(example[image_key])

    with reporting_damage(builder.data_dir):
        count = sum(sizes[split] for split in used)
        try:
            x = images.decode_all(encoded_images(), count, info.name, request)
        except (DecodeError, IndexError, RuntimeError) as error:
            raise OSError(error) from error
        if len(labels) < count:
            raise EOFError(f"it has {len(labels):,} of its {count:,} examples")

    contents = Contents(
        x,
        validation_size=sizes["validation"] if "validation" in held_out else 0,
        test_size=sizes["test"] if "test" in held_out else 0,
        kept_order="as prepared by tfds",
        notes=["This copy was prepared by tfds, whose order is not the publisher's."],
    )
    if unused := [name for name in sizes if name not in used]:
        contents.notes.append(f"These splits are left out: {', '.join(unused)}.")
    if label_key is not None:
        contents.y = np.where(np.array(labels) < 0, np.nan, labels)  # tfds marks no label by -1.
        names = info.features[label_key].names
        if names != [str(number) for number in range(len(names))]:
            contents.class_names = tuple(names)
    return contents


def _records(builder: Any, split: str) -> Iterator[bytes]:
    if builder.info.file_format not in (None, tfds.core.FileFormat.TFRECORD):
        raw = tfds.decode.DeserializeMethod.RAW_BYTES
        source = builder.as_data_source(split, deserialize_method=raw)
        for start in range(0, len(source), 256):
            yield from source.__getitems__(range(start, min(start + 256, len(source))))
        return
    # tfds reads its default format only through TensorFlow, but the framing is simple.
    for path in map(Path, builder.info.splits[split].filepaths):
        size = path.stat().st_size
        with path.open("rb") as file:
            while file.tell() < size:
                length, _ = _RECORD_HEADER.unpack(read_exactly(file, _RECORD_HEADER.size))
                if length > size:
                    raise EOFError("a record is longer than its file")
                yield read_exactly(file, length + _RECORD_CHECKSUM_BYTES)[:length]
