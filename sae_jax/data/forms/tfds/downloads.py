"""Checksummed downloads into tfds's data directory, with a prompt answer when offline."""

import contextlib
import queue
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import requests
import tensorflow_datasets as tfds
from tensorflow_datasets.core.download import checksums, resource

from sae_jax.data.limits import check_size
from sae_jax.errors import UsageError

_PATIENCE_SECONDS = 5
_WrongChecksum = tfds.download.download_manager.NonMatchingChecksumError


class Downloads(NamedTuple):
    name: str
    url_infos: Mapping[str, checksums.UrlInfo]
    data_dir: Path

    def missing(self) -> list[str]:
        """The addresses whose files are in none of the places where tfds looks."""
        folder, urls = self.data_dir / "downloads", []
        for url, info in self.url_infos.items():
            cached = resource.get_dl_fname(url, info.checksum)
            places = f"{self.name}/{cached}", cached, f"manual/{info.filename}"
            urls += [] if any((folder / place).is_file() for place in places) else [url]
        return urls

    def fetch(self) -> dict[str, Path]:
        """Each of the set's files by its published name, fetched unless it is here already."""
        with self.under_way():
            paths = tfds.download.DownloadManager(
                download_dir=self.data_dir / "downloads",
                manual_dir=self.data_dir / "downloads" / "manual",
                url_infos=dict(self.url_infos),
                dataset_name=self.name,
                force_checksums_validation=True,
            ).download({info.filename: url for url, info in self.url_infos.items()})
        return {filename: Path(path) for filename, path in paths.items()}

    @contextlib.contextmanager
    def under_way(self) -> Iterator[None]:
        """Turns what can go wrong into a message, and hides a needless progress bar."""
        urls = [url for url in self.missing() if url.startswith("http")]
        check_size(sum(self.url_infos[url].size for url in urls), self.name, "Use a smaller set.")
        try:
            _check_reachable(urls[0]) if urls else tfds.disable_progress_bar()
            yield
        except (OSError, tfds.download.DownloadError, _WrongChecksum) as error:
            is_changed = isinstance(error, _WrongChecksum)
            fault = "a file has the wrong checksum" if is_changed else str(error).partition("\n")[0]
            files = ", ".join(sorted(str(info.filename) for info in self.url_infos.values())[:4])
            raise UsageError(
                f"Cannot download {self.name}: {fault}. Pass a local copy with --data=PATH (the "
                f"publisher's folder or archive: {files}), or set TFDS_DATA_DIR to a folder that "
                f"has the set (it is now {self.data_dir})."
            ) from error
        finally:
            tfds.enable_progress_bar()


def _check_reachable(url: str) -> None:
    """Tries one address once. tfds itself retries for minutes, and sets no time limit."""
    answers: queue.Queue[str | None] = queue.Queue()

    def ask() -> None:
        try:
            with requests.get(url, stream=True, timeout=_PATIENCE_SECONDS) as response:
                answers.put(None if response.ok else f"HTTP status {response.status_code}")
        except requests.RequestException:
            answers.put("no connection")

    # A thread, because the timeout of `requests` does not cover looking up the host's name.
    (thread := threading.Thread(target=ask, daemon=True)).start()
    thread.join(_PATIENCE_SECONDS)
    if fault := "no answer" if answers.empty() else answers.get():
        raise OSError(f"{fault} at {url}")
