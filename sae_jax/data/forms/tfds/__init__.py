"""Sets by their tfds names. Importing this imports tfds, so only a named set does."""

import os
import re
from pathlib import Path

import tensorflow_datasets as tfds
from google.protobuf.json_format import ParseError
from tensorflow_datasets.core import DatasetBuilder, read_only_builder
from tensorflow_datasets.core.download import extractor
from tensorflow_datasets.core.utils import gcs_utils

from sae_jax.data.forms import published
from sae_jax.data.forms.contents import Contents, Request
from sae_jax.data.forms.tfds import prepared
from sae_jax.data.forms.tfds.downloads import Downloads
from sae_jax.errors import UsageError

# Otherwise some releases ask Google's storage about each set, which hangs with no network.
gcs_utils._is_gcs_disabled = True


def read(name: str, request: Request) -> Contents | None:
    """Prefers the publisher's files if they are here, then a prepared copy, then a download."""
    if not re.fullmatch(r"\w+(/[\w.-]+)?(:[\d.*]+)?", name):
        raise UsageError(f"{name!r} is not a tfds name. Use tfds:NAME or tfds:NAME/CONFIG.")
    data_dir = Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()
    if name not in published.NAMED_SETS:
        return prepared.read(_find_prepared(name, data_dir) or _prepare(name, data_dir), request)
    # tfds's own builders for these need TensorFlow and shuffle, so read the downloads directly.
    downloads = Downloads(name, tfds.builder_cls(name).url_infos, data_dir)
    if downloads.missing() and (builder := _find_prepared(name, data_dir)):
        return prepared.read(builder, request)
    if len(files := downloads.fetch()) == 1:
        return published.read(files.popitem()[1], request)
    return published.read_files({**files}, name, request)


def _find_prepared(name: str, data_dir: Path) -> DatasetBuilder | None:
    try:
        return read_only_builder.builder_from_files(name, data_dir=str(data_dir))
    except tfds.core.registered.DatasetNotFoundError:
        return None
    except (ValueError, ParseError) as error:
        fix = "Delete it or prepare it again."
        raise UsageError(f"{name} in {data_dir} has damaged metadata ({error}). {fix}") from error


def _prepare(name: str, data_dir: Path) -> DatasetBuilder:
    try:
        # The default format, TFRecord, cannot be written without TensorFlow.
        builder = tfds.builder(name, data_dir=str(data_dir), file_format="array_record")
        prepared.image_key(builder.info)
        with Downloads(builder.name, builder.url_infos or {}, data_dir).under_way():
            config = tfds.download.DownloadConfig(try_download_gcs=False)
            builder.download_and_prepare(download_config=config)
        return builder
    except UsageError:
        raise
    except tfds.core.registered.DatasetNotFoundError as error:
        raise UsageError(
            f"tfds has no set named {name!r}, and none is prepared in {data_dir}. "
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
