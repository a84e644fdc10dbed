"""Checksummed downloads into tfds's data directory, with a prompt answer when offline."""

import contextlib
import queue
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import requests
import tensorflow_datasets as tfds
from tensorflow_datasets.core.download import resource

from sae_jax.data.limits import check_size
from sae_jax.errors import UsageError

_PATIENCE_SECONDS = 5

UrlInfos = Mapping[str, Any]
"""tfds's catalogue entry for a set: the size, checksum and file name at each address."""


def missing_urls(name: str, url_infos: UrlInfos, data_dir: Path) -> list[str]:
    """The addresses whose files are in none of the places where tfds looks."""
    folder = data_dir / "downloads"

    def is_here(url: str, info: Any) -> bool:
        cached = resource.get_dl_fname(url, info.checksum)
        places = [folder / name / cached, folder / cached, folder / "manual" / str(info.filename)]
        return any(place.is_file() for place in places)

    return [url for url, info in url_infos.items() if not is_here(url, info)]


def download(name: str, url_infos: UrlInfos, data_dir: Path) -> dict[str, Path]:
    """Each of the set's files by its published name, fetched unless it is here already."""
    check_reachable(name, url_infos, data_dir)
    with reporting_failure(name, url_infos, data_dir):
        manager = tfds.download.DownloadManager(
            download_dir=data_dir / "downloads",
            manual_dir=data_dir / "downloads" / "manual",
            url_infos=dict(url_infos),
            dataset_name=name,
            force_checksums_validation=True,
        )
        paths = manager.download({info.filename: url for url, info in url_infos.items()})
    return {filename: Path(path) for filename, path in paths.items()}


def check_reachable(name: str, url_infos: UrlInfos, data_dir: Path) -> None:
    """Tries one address once. tfds itself retries for minutes, and sets no time limit."""
    urls = [url for url in missing_urls(name, url_infos, data_dir) if url.startswith("http")]
    if not urls:
        return
    check_size(sum(url_infos[url].size for url in urls), name, "Choose a smaller set.")
    answers: queue.Queue[str | None] = queue.Queue()

    def ask() -> None:
        try:
            with requests.get(urls[0], stream=True, timeout=_PATIENCE_SECONDS) as response:
                answers.put(None if response.ok else f"HTTP status {response.status_code}")
        except requests.RequestException:
            answers.put("no connection")

    # A thread, because the timeout of `requests` does not cover looking up the host's name.
    threading.Thread(target=ask, daemon=True).start()
    try:
        fault = answers.get(timeout=_PATIENCE_SECONDS)
    except queue.Empty:
        fault = "no answer"
    if fault is not None:
        raise _failure(name, f"{fault} at {urls[0]}", url_infos, data_dir)


@contextlib.contextmanager
def reporting_failure(name: str, url_infos: UrlInfos, data_dir: Path) -> Iterator[None]:
    """Turns what can go wrong in a download into a message, and hides a needless progress bar."""
    is_cached = not missing_urls(name, url_infos, data_dir)
    if is_cached:
        tfds.disable_progress_bar()
    try:
        yield
    except tfds.download.download_manager.NonMatchingChecksumError as error:
        fault = "a file has the wrong checksum, so it is damaged or has been changed"
        raise _failure(name, fault, url_infos, data_dir) from error
    except (OSError, tfds.download.DownloadError) as error:
        raise _failure(name, str(error).partition("\n")[0], url_infos, data_dir) from error
    finally:
        if is_cached:
            tfds.enable_progress_bar()


def _failure(name: str, fault: str, url_infos: UrlInfos, data_dir: Path) -> UsageError:
    files = ", ".join(sorted(str(info.filename) for info in url_infos.values())[:4])
    return UsageError(
        f"Cannot download {name}: {fault}. Pass a local copy with --data=PATH (the publisher's "
        f"folder or archive: {files}), or set TFDS_DATA_DIR to a folder that has the set "
        f"(it is now {data_dir})."
    )
