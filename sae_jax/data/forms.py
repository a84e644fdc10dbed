"""Chooses the reader for a name or a path."""

from pathlib import Path

from sae_jax.data import arrays, digits, publishers
from sae_jax.data.contents import Contents, Request
from sae_jax.data.streams import reporting_damage
from sae_jax.errors import UsageError


def read(name: str, request: Request) -> Contents:
    if name == "digits":
        return digits.read()
    path = Path(name).expanduser()
    with reporting_damage(path):
        if path.suffix == ".npz":
            return arrays.read_npz(path, request)
        if path.suffix == ".npy":
            return arrays.read_npy(path, request)
        if contents := publishers.read(path, request):
            return contents
    raise UsageError(f"{path} holds no data set.")
