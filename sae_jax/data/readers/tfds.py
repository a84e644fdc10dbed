"""Reads sets by their tfds names, without TensorFlow. tfds is imported only for such a set."""

import contextlib
import functools
import io
import os
import re
import struct
import threading
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import jax
import numpy as np
import requests
import tensorflow_datasets as tfds
from google.protobuf.json_format import ParseError
from google.protobuf.message import DecodeError
from tensorflow_datasets.core import DatasetBuilder, DatasetInfo, read_only_builder
from tensorflow_datasets.core.download import checksums, download_manager, extractor, resource
from tensorflow_datasets.core.utils import gcs_utils

from sae_jax.buckets.addresses import Address, locate
from sae_jax.buckets.copies import local_copy
from sae_jax.data.limits import check_size, read_exactly, reporting_damage
from sae_jax.data.readers import published
from sae_jax.data.readers.pixels import Encoded, decode_all
from sae_jax.data.readers.raw_view import RawView, ReadRequest, splits_from_sizes
from sae_jax.errors import UsageError

# Otherwise some releases ask Google's storage about each set, which hangs with no network.
gcs_utils._is_gcs_disabled = True
_TIMEOUT_SECONDS = 5
_Catalogue = Mapping[str, checksums.UrlInfo]


def read(name: str, request: ReadRequest) -> RawView | None:
    """Prefers the publisher's files if they are here, then a prepared copy, then a download."""
    if not re.fullmatch(r"\w+(/[\w.-]+)?(:[\d.*]+)?", name):
        raise UsageError(f"{name!r} is not a tfds name. Use tfds:NAME or tfds:NAME/CONFIG.")
    if name not in published.NAMED_SETS:
        return _read_prepared(_find_prepared(name) or _prepare(name, _data_dir()), request)
    # tfds's own builders for these need TensorFlow and shuffle, so read the downloads directly.
    catalogue = tfds.builder_cls(name).url_infos
    wanted = [path for url, info in catalogue.items() for path in _download_paths(name, url, info)]
    data_dir = _data_dir(*wanted)
    if _missing_urls(name, catalogue, data_dir) and (builder := _find_prepared(name)):
        return _read_prepared(builder, request)
    with _reporting_download_errors(name, catalogue):
        _check_downloads(name, catalogue, data_dir)
        paths = tfds.download.DownloadManager(
            download_dir=data_dir / "downloads",
            manual_dir=data_dir / "downloads" / "manual",
            url_infos=dict(catalogue),
            dataset_name=name,
            force_checksums_validation=True,
        ).download({info.filename: url for url, info in catalogue.items()})
    if len(paths) == 1:
        return published.read(Path(*paths.values()), request)
    return published.read_files({key: Path(path) for key, path in paths.items()}, name, request)


def _configured_dir() -> Path | Address:
    return locate(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")


def _data_dir(*wanted: str) -> Path:
    """Returns a local data directory. From a bucket, the `wanted` paths are copied to it."""
    named = _configured_dir()
    return named if isinstance(named, Path) else local_copy(named, wanted)


def _download_paths(name: str, url: str, info: checksums.UrlInfo) -> list[str]:
    """Where tfds looks for a download."""
    cached = resource.get_dl_fname(url, info.checksum)
    return [f"downloads/{at}" for at in (f"{name}/{cached}", cached, f"manual/{info.filename}")]


def _missing_urls(name: str, catalogue: _Catalogue, data_dir: Path) -> list[str]:
    return [
        url
        for url, info in catalogue.items()
        if not any((data_dir / place).is_file() for place in _download_paths(name, url, info))
    ]


def _check_downloads(name: str, catalogue: _Catalogue, data_dir: Path) -> None:
    """Refuses what is too large or out of reach, and hides a needless progress bar."""
    urls = [url for url in _missing_urls(name, catalogue, data_dir) if url.startswith("http")]
    check_size(sum(catalogue[url].size for url in urls), name, "Use a smaller set.")
    _check_reachable(urls[0]) if urls else tfds.disable_progress_bar()


def _check_each_request(builder: DatasetBuilder, data_dir: Path) -> None:
    """A catalogue mixes the files of all configs, so each request is checked as it comes."""
    catalogue, make_manager = builder.url_infos or {}, builder._make_download_manager

    def checked(download: Callable[[object], object], url_or_urls: object) -> object:
        urls = [str(getattr(leaf, "url", leaf)) for leaf in jax.tree.leaves(url_or_urls)]
        own = {url: catalogue[url] for url in urls if url in catalogue}
        _check_downloads(builder.name, own, data_dir)
        return download(url_or_urls)

    def checking_manager(**options: object) -> tfds.download.DownloadManager:
        manager = make_manager(**options)
        for method in ("download", "download_and_extract"):
            setattr(manager, method, functools.partial(checked, getattr(manager, method)))
        return manager

    builder._make_download_manager = checking_manager


@contextlib.contextmanager
def _reporting_download_errors(name: str, catalogue: _Catalogue) -> Iterator[None]:
    """Turns what can go wrong into a message that says how to do without the download."""
    wrong_checksum = download_manager.NonMatchingChecksumError
    try:
        yield
    except (OSError, tfds.download.DownloadError, wrong_checksum) as error:
        is_changed = isinstance(error, wrong_checksum)
        fault = "a file has the wrong checksum" if is_changed else str(error).partition("\n")[0]
        files = ", ".join(sorted(str(info.filename) for info in catalogue.values())[:4])
        raise UsageError(
            f"Cannot download {name}: {fault}. Pass a local copy with --data=PATH (the "
            f"publisher's folder or archive: {files}), or set TFDS_DATA_DIR to a folder that "
            f"has the set (it is now {_configured_dir()})."
        ) from error
    finally:
        tfds.enable_progress_bar()


def _check_reachable(url: str) -> None:
    """Tries one address once. tfds itself retries for minutes, and sets no time limit."""
    fault = "no answer"

    def ask() -> None:
        nonlocal fault
        try:
            with requests.get(url, stream=True, timeout=_TIMEOUT_SECONDS) as response:
                fault = "" if response.ok else f"HTTP status {response.status_code}"
        except requests.RequestException:
            fault = "no connection"

    # A thread, because the timeout of `requests` does not cover looking up the host's name.
    (thread := threading.Thread(target=ask, daemon=True)).start()
    thread.join(_TIMEOUT_SECONDS)
    if fault:
        raise OSError(f"{fault} at {url}")


def _find_prepared(name: str) -> DatasetBuilder | None:
    data_dir = _data_dir(name.partition(":")[0])
    try:
        return read_only_builder.builder_from_files(name, data_dir=str(data_dir))
    except tfds.core.registered.DatasetNotFoundError:
        return None
    except (ValueError, ParseError) as error:
        fix = "Delete it or prepare it again."
        raise UsageError(
            f"{name} in {_configured_dir()} has damaged metadata ({error}). {fix}"
        ) from error


def _prepare(name: str, data_dir: Path) -> DatasetBuilder:
    try:
        # The default format, TFRecord, cannot be written without TensorFlow.
        builder = tfds.builder(name, data_dir=str(data_dir), file_format="array_record")
        _image_key(builder.info)
        _check_each_request(builder, data_dir)
        with _reporting_download_errors(builder.name, builder.url_infos or {}):
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=config)
        return builder
    except UsageError:
        raise
    except tfds.core.registered.DatasetNotFoundError as error:
        raise UsageError(
            f"tfds has no set named {name!r}, and none is prepared in {_configured_dir()}. "
            "Check it against tfds.list_builders(), which omits sets that need missing packages."
        ) from error
    # tfds asserts when files must be fetched by hand.
    except (ImportError, ValueError, AssertionError, extractor.ExtractError) as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        if not isinstance(cause, ImportError):
            raise UsageError(f"tfds cannot open {name}: {' '.join(str(error).split())}") from error
        package = (cause.name or "tensorflow").partition(".")[0]
        install = "'sae-jax[tensorflow]'" if package == "tensorflow" else package
        raise UsageError(
            f"tfds needs {package} to prepare {name}. Run `pip install {install}`, or set "
            "TFDS_DATA_DIR to a folder where the set is already prepared."
        ) from error


def _image_key(info: DatasetInfo) -> str:
    if keys := _feature_keys(info, tfds.features.Image, "image"):
        return keys[0]
    raise UsageError(f"tfds:{info.name} is not an image set. Save its numbers as a CSV file.")


def _read_prepared(builder: DatasetBuilder, request: ReadRequest) -> RawView:
    info, image = builder.info, _image_key(builder.info)
    label_keys = _feature_keys(info, tfds.features.ClassLabel, "label")
    label = request.source.label or next(iter(label_keys), None)
    is_evident = len(label_keys) < 2 or label in ("label", *(info.supervised_keys or ()))
    if request.purpose == "labelled" and not (is_evident or request.source.label):
        raise UsageError(f"{info.name} has several labels. Pass --label: {', '.join(label_keys)}.")
    if info.features[image].np_dtype == np.float32:  # tfds stores a float's bytes as RGBA.
        raise UsageError(f"{info.name} has floating-point images. Save them in an .npz file.")
    counts = {str(name): split.num_examples for name, split in info.splits.items()}
    training = [name for name in ("train", "unlabelled", "unlabeled") if name in counts]
    held_out = [name for name in ("validation", "test") if name in counts and training]
    used = (training or list(counts)[:1]) + held_out  # A lone split may have any name.
    labels = list[int]()

    def encoded_images() -> Iterator[Encoded]:
        decoders = {image: tfds.decode.SkipDecoding()}  # To be converted like image files.
        labels.clear()
        for split in used:
            for row, record in enumerate(_records(builder, split)):
                example = info.features.deserialize_example_np(record, decoders=decoders)
                labels.append(int(example[label]) if label in label_keys else -1)
                yield f"{split} image {row} of {info.name}", io.BytesIO(example[image])

    with reporting_damage(builder.data_dir):
        try:
            count = sum(map(counts.__getitem__, used))
            x, framed = decode_all(encoded_images, count, info.name, request)
        except (DecodeError, IndexError, RuntimeError, StopIteration) as error:
            raise OSError(error) from error
        if len(labels) < len(x):
            raise EOFError(f"it has {len(labels):,} of its {len(x):,} examples")

    sizes = [counts[name] if name in held_out else 0 for name in ("validation", "test")]
    splits = splits_from_sizes(len(x) - sum(sizes), *sizes)
    view = RawView(x, None, splits, column_names=label_keys, framed=framed)
    view.kept_order = "as prepared by tfds"
    view.notes.append("This copy was prepared by tfds, whose order is not the publisher's.")
    if unused := [name for name in counts if name not in used]:
        view.notes.append(f"These splits are left out: {', '.join(unused)}.")
    if label in label_keys and request.purpose == "labelled":
        view.y = np.where(np.array(labels) < 0, np.nan, labels)  # tfds marks no label by -1.
        if (names := info.features[label].names) != [*map(str, range(len(names)))]:
            view.class_names = tuple(names)
        if len(label_keys) > 1:
            view.column_notes.append(f"Label: {label} (--label takes {', '.join(label_keys)})")
    return view


def _feature_keys(info: DatasetInfo, kind: type, usual: str) -> list[str]:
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
