"""A publisher's files by name, whether they lie in a folder or in an archive."""

import contextlib
import functools
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple, cast

from sae_jax.data.limits import check_size
from sae_jax.errors import UsageError


class Member(NamedTuple):
    """One file of a bundle. Nothing is ever extracted to disk."""

    path: Path
    size: int
    open: Callable[[], IO[bytes]]


Bundle = dict[str, Member]
"""Files by base name, in the archive's order: a compressed tar is slow to read in any other."""


def file_member(path: Path) -> Member:
    return Member(path, path.stat().st_size, lambda: path.open("rb"))


@contextlib.contextmanager
def open_bundle(path: Path, wanted: re.Pattern[str]) -> Iterator[Bundle]:
    """The `wanted` files nearest the root of an archive, or in a folder or one level below it."""
    with contextlib.ExitStack() as stack:
        if path.is_dir():
            files = [
                p for p in (*path.glob("*"), *path.glob("[!.]*/*")) if wanted.fullmatch(p.name)
            ]
            members = [file_member(file) for file in sorted(files) if file.is_file()]
        elif path.suffix.lower() == ".zip":
            archive = stack.enter_context(zipfile.ZipFile(path))
            members = [
                Member(path / i.filename, i.file_size, functools.partial(archive.open, i))
                for i in archive.infolist()
                if not i.is_dir()
            ]
        else:
            members = list(_tar_members(stack.enter_context(tarfile.open(path)), path))
        members = [member for member in members if wanted.fullmatch(member.path.name)]
        depth = min((len(member.path.parts) for member in members), default=0)
        nearest = [member for member in members if len(member.path.parts) == depth]
        if len(folders := sorted({member.path.parent.name for member in nearest})) > 1:
            raise UsageError(f"{path} holds several data sets, {folders}. Pass the folder of one.")
        yield {member.path.name: member for member in nearest}


def _tar_members(tar: tarfile.TarFile, path: Path) -> Iterator[Member]:
    for info in tar:
        check_size(info.offset + info.size, path)  # Stepping to the next header unpacks this one.
        if info.isfile():
            opener = cast(Callable[[], IO[bytes]], functools.partial(tar.extractfile, info))
            yield Member(path / info.name, info.size, opener)
