"""The binary edition of CIFAR-10 and CIFAR-100."""

import numpy as np

from sae_jax.data.forms.contents import Contents
from sae_jax.data.forms.published.bundles import Bundle
from sae_jax.data.forms.streams import read_exactly, reporting_damage
from sae_jax.data.limits import allocate, row_blocks
from sae_jax.errors import UsageError

FILE_NAMES = (
    r"(data_batch_\d|test_batch)(\.bin)?|(train|test)(\.bin)?|meta"
    r"|batches\.meta\.txt|fine_label_names\.txt"
)
_TEN = (*(f"data_batch_{i}.bin" for i in range(1, 6)), "test_batch.bin")
_HUNDRED = ("train.bin", "test.bin")
_PIXELS = 3 * 32 * 32


def read(bundle: Bundle, what: object) -> Contents | None:
    """The set in `bundle`, or None if it is not CIFAR."""
    if bundle.keys() & _TEN:
        return _read_batches(bundle, _TEN, "batches.meta.txt", 10, what)
    if bundle.keys() & _HUNDRED:
        return _read_batches(bundle, _HUNDRED, "fine_label_names.txt", 100, what)
    if "data_batch_1" in bundle or bundle.keys() >= {"train", "meta"}:
        raise UsageError(
            f"{what} is CIFAR's pickled Python edition, and loading a pickle can run any code. Use "
            f"cifar-{100 if 'meta' in bundle else 10}-binary.tar.gz from the same page."
        )
    return None


def _read_batches(
    bundle: Bundle, batches: tuple[str, ...], names_file: str, classes: int, what: object
) -> Contents:
    if missing := [name for name in batches if name not in bundle]:
        raise UsageError(f"{what} lacks {', '.join(missing)}. Unpack or download it again.")
    record = _PIXELS + (1 if classes == 10 else 2)  # CIFAR-100's fine label follows a coarse one.
    counts = [bundle[name].size // record for name in batches]
    x = allocate((sum(counts), 32, 32, 3), np.uint8, what)
    y, names = np.empty(len(x), np.uint8), None
    for name, member in bundle.items():
        with reporting_damage(member.path), member.open() as stream:
            if name == names_file:
                if len(names := tuple(stream.read().decode(errors="replace").split())) < classes:
                    raise EOFError("it has too few names")
            elif name in batches:
                if member.size % record or not member.size:
                    raise EOFError(f"its size is not a whole number of {record:,}-byte images")
                start = sum(counts[: batches.index(name)])
                for block in row_blocks(x[start : start + member.size // record]):
                    data = read_exactly(stream, len(block) * record)
                    records = np.frombuffer(data, np.uint8).reshape(-1, record)
                    if (labels := records[:, -_PIXELS - 1]).max() >= classes:
                        raise OSError(f"it has label {labels.max()} in a set of {classes} classes")
                    y[start : (start := start + len(block))] = labels
                    planes = records[:, -_PIXELS:].reshape(-1, 3, 32, 32)
                    for channel in range(3):  # Several times faster than one transposed copy.
                        block[..., channel] = planes[:, channel]
    sizes = sum(counts[:-1]), 0, counts[-1]
    return Contents(x, y, sizes, class_names=names, kept_order="published")
