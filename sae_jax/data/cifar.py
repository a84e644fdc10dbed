"""The binary edition of CIFAR-10 and CIFAR-100."""

from typing import NamedTuple

import numpy as np

from sae_jax.data.bundles import Bundle, Member
from sae_jax.data.contents import Contents
from sae_jax.data.limits import allocate, row_blocks
from sae_jax.data.streams import read_exactly, reporting_damage
from sae_jax.errors import UsageError

FILE_NAMES = (
    r"(data_batch_\d|test_batch)(\.bin)?|(train|test)(\.bin)?|meta"
    r"|batches\.meta\.txt|fine_label_names\.txt"
)
_SIDE, _CHANNELS = 32, 3


class _Edition(NamedTuple):
    train: tuple[str, ...]
    test: str
    names: str
    label_bytes: int  # The last is the one used: CIFAR-100's fine label follows its coarse one.
    classes: int

    @property
    def record_bytes(self) -> int:
        return self.label_bytes + _CHANNELS * _SIDE * _SIDE


_EDITIONS = (
    _Edition(
        tuple(f"data_batch_{i}.bin" for i in range(1, 6)),
        "test_batch.bin",
        "batches.meta.txt",
        label_bytes=1,
        classes=10,
    ),
    _Edition(("train.bin",), "test.bin", "fine_label_names.txt", label_bytes=2, classes=100),
)


def read(bundle: Bundle, what: object) -> Contents | None:
    """The set in `bundle`, or None if it is not CIFAR."""
    for edition in _EDITIONS:
        if any(name in bundle for name in (*edition.train, edition.test)):
            return _read_edition(bundle, edition, what)
    if "data_batch_1" in bundle or bundle.keys() >= {"train", "meta"}:
        archive = "cifar-100-binary.tar.gz" if "meta" in bundle else "cifar-10-binary.tar.gz"
        raise UsageError(
            f"{what} is CIFAR's pickled Python edition, and loading a pickle can run any code. "
            f"Use the binary edition, {archive}, from the same page."
        )
    return None


def _read_edition(bundle: Bundle, edition: _Edition, what: object) -> Contents:
    batches = (*edition.train, edition.test)
    if missing := [name for name in batches if name not in bundle]:
        raise UsageError(f"{what} lacks {', '.join(missing)}. Unpack or download it again.")
    counts = [_count_records(bundle[name], edition) for name in batches]
    x = allocate((sum(counts), _SIDE, _SIDE, _CHANNELS), np.uint8, what)
    y = np.empty(len(x), np.uint8)
    ends = np.cumsum(counts)
    rows = {name: slice(e - n, e) for name, n, e in zip(batches, counts, ends, strict=True)}

    names = None
    for name, member in bundle.items():
        if name in rows:
            _read_batch(member, edition, x[rows[name]], y[rows[name]])
        elif name == edition.names:
            with reporting_damage(member.path), member.open() as stream:
                names = tuple(stream.read().decode(errors="replace").split())
    if names is not None and len(names) <= y.max():
        raise UsageError(f"{edition.names} in {what} is truncated. Copy or download it again.")
    return Contents(x, y, test_size=counts[-1], class_names=names, kept_order="published")


def _count_records(member: Member, edition: _Edition) -> int:
    count, rest = divmod(member.size, edition.record_bytes)
    if rest or not count:
        raise UsageError(
            f"{member.path} is truncated: {member.size:,} bytes is not a whole number of "
            f"{edition.record_bytes:,}-byte images. Copy or download it again."
        )
    return count


def _read_batch(member: Member, edition: _Edition, x: np.ndarray, y: np.ndarray) -> None:
    start = 0
    with reporting_damage(member.path), member.open() as stream:
        for block in row_blocks(x):
            data = read_exactly(stream, len(block) * edition.record_bytes)
            records = np.frombuffer(data, np.uint8).reshape(len(block), -1)
            y[start : start + len(block)] = records[:, edition.label_bytes - 1]
            planes = records[:, edition.label_bytes :].reshape(-1, _CHANNELS, _SIDE, _SIDE)
            for channel in range(_CHANNELS):  # Several times faster than one transposed copy.
                block[..., channel] = planes[:, channel]
            start += len(block)
    if y.max() >= edition.classes:
        raise UsageError(
            f"{member.path} is damaged: it has label {y.max()} in a set of {edition.classes} "
            "classes. Copy or download it again."
        )
