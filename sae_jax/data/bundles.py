"""A publisher's files by name, whether they lie in a folder or in an archive."""

import contextlib
import functools
import os
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, cast

from sae_jax.data.limits import check_size
from sae_jax.errors import UsageError

ARCHIVE_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz")


class Member(NamedTuple):
    """One file of a bundle. Nothing is ever extracted to disk."""

    path: str
    size: int
    open: Callable[[], IO[bytes]]


Bundle = dict[str, Member]
"""Files by base name, in the archive's order: a compressed tar is slow to read in any other."""


def file_member(path: Path) -> Member:
    return Member(str(path), path.stat().st_size, lambda: path.open("rb"))


@contextlib.contextmanager
def open_bundle(path: Path, wanted: re.Pattern[str]) -> Iterator[Bundle]:
    """The files with `wanted` names in an archive, or in a folder or one level below it."""
    if path.is_dir():
        yield _nearest(_folder_members(path, wanted), path)
    elif path.suffix.lower() == ".zip":
        with zipfile.ZipFile(path) as archive:
            members = [
                Member(f"{path}/{i.filename}", i.file_size, functools.partial(archive.open, i))
                for i in archive.infolist()
                if not i.is_dir() and _is_wanted(i.filename, wanted)
            ]
            yield _nearest(members, path)
    else:
        with tarfile.open(path) as tar:
            yield _nearest(list(_tar_members(tar, path, wanted)), path)


def _is_wanted(path: str, wanted: re.Pattern[str]) -> bool:
    name = path.rpartition("/")[2]
    return not name.startswith(".") and wanted.fullmatch(name) is not None


def _folder_members(folder: Path, wanted: re.Pattern[str]) -> list[Member]:
    below = [p for p in sorted(folder.iterdir()) if p.is_dir() and not p.name.startswith(".")]
    return [
        file_member(place / name)
        for place in (folder, *below)
        for name in sorted(name for name in os.listdir(place) if _is_wanted(name, wanted))
        if (place / name).is_file()
    ]


def _tar_members(tar: tarfile.TarFile, path: Path, wanted: re.Pattern[str]) -> Iterator[Member]:
    total = 0
    for info in tar:
        total += info.size
        check_size(total, path)  # Stepping to the next header unpacks this member.
        if info.isfile() and _is_wanted(info.name, wanted):
            opener = cast(Callable[[], IO[bytes]], functools.partial(tar.extractfile, info))
            yield Member(f"{path}/{info.name}", info.size, opener)


def _nearest(members: list[Member], root: Path) -> Bundle:
    """The members of the one folder that is closest to the root."""
    folders = {Path(member.path).parent for member in members}
    depth = min((len(folder.parts) for folder in folders), default=0)
    nearest = sorted(folder for folder in folders if len(folder.parts) == depth)
    if len(nearest) > 1:
        names = ", ".join(folder.name for folder in nearest)
        raise UsageError(f"{root} holds several data sets ({names}). Pass the folder of one.")
    return {
        Path(member.path).name: member
        for member in members
        if len(Path(member.path).parts) == depth + 1
    }
