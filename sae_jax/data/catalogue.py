"""Sets by their tfds names. Importing this imports tfds, so only a named set does."""

import os
import re
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds
from google.protobuf.json_format import ParseError
from tensorflow_datasets.core import read_only_builder
from tensorflow_datasets.core.download import extractor
from tensorflow_datasets.core.utils import gcs_utils

from sae_jax.data import downloads, prepared, publishers
from sae_jax.data.contents import Contents, Request
from sae_jax.errors import UsageError

# Otherwise some releases ask Google's storage about each set, which hangs with no network.
gcs_utils._is_gcs_disabled = True


def read(name: str, request: Request) -> Contents:
    """Prefers the publisher's files if they are here, then a prepared copy, then a download."""
    if not re.fullmatch(r"\w+(/[\w.-]+)?(:[\d.*]+)?", name):
        raise UsageError(f"{name!r} is not a tfds name. Use tfds:NAME or tfds:NAME/CONFIG.")
    data_dir = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    if name not in publishers.NAMED_SETS:
        return prepared.read(_find_prepared(name, data_dir) or _prepare(name, data_dir), request)

    # tfds's own builders for these need TensorFlow and shuffle, so read the downloads directly.
    url_infos = tfds.builder_cls(name).url_infos
    is_incomplete = bool(downloads.missing_urls(name, url_infos, data_dir))
    if is_incomplete and (builder := _find_prepared(name, data_dir)):
        return prepared.read(builder, request)
    return publishers.read_downloads(downloads.download(name, url_infos, data_dir), name, request)


def _find_prepared(name: str, data_dir: Path) -> Any | None:
    try:
        return read_only_builder.builder_from_files(name, data_dir=str(data_dir))
    except tfds.core.registered.DatasetNotFoundError:
        return None
    except (ValueError, ParseError) as error:
        raise UsageError(
            f"The copy of {name} in {data_dir} has damaged metadata ({error}). "
            "Delete it or prepare it again."
        ) from error


def _prepare(name: str, data_dir: Path) -> Any:
    try:
        # The default format, TFRecord, cannot be written without TensorFlow.
        builder = _new_builder(name, data_dir, file_format="array_record")
        prepared.image_and_label_keys(builder.info)
        url_infos = builder.url_infos or {}
        downloads.check_reachable(builder.name, url_infos, data_dir)
        with downloads.reporting_failure(builder.name, url_infos, data_dir):
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=config)
    # tfds asserts when files must be fetched by hand.
    except (ImportError, AssertionError, extractor.ExtractError) as error:
        raise _explain(name, error) from error
    return builder


def _explain(name: str, error: BaseException) -> UsageError:
    cause = error
    while cause.__cause__ is not None:
        cause = cause.__cause__
    if not isinstance(cause, ImportError):
        return UsageError(f"tfds cannot prepare {name}: {error}")
    package = (cause.name or "tensorflow").partition(".")[0]
    install = "'sae-jax[tensorflow]'" if package == "tensorflow" else package
    return UsageError(
        f"tfds needs {package} to prepare {name}. Run `pip install {install}`, or set "
        "TFDS_DATA_DIR to a folder where the set is already prepared."
    )


def _new_builder(name: str, data_dir: Path, file_format: str) -> Any:
    try:
        return tfds.builder(name, data_dir=str(data_dir), file_format=file_format)
    except tfds.core.registered.DatasetNotFoundError as error:
        raise UsageError(
            f"tfds has no set named {name!r}, and none is prepared in {data_dir}. "
            "Check it against tfds.list_builders(), which omits sets that need missing packages."
        ) from error
    except ValueError as error:
        raise UsageError(f"tfds cannot open {name}: {str(error).splitlines()[0]}") from error
