"""Time sae-jax beside its peers: python -m experiments.benchmark --data_dir=DIR [--only=A,B].

docs/benchmarks.md says what DIR holds.
Run it alone on the machine, with the `bench` extra.
"""

import contextlib
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import jax
import torch
from absl import app, flags

from experiments.benchmarks import (
    commands,
    dictionaries,
    estimators,
    features,
    harvesting,
    learners,
    networks,
    peers,
    readers,
    scans,
)
from experiments.benchmarks.harness import Data, product_rate
from sae_jax.kernels.compiler import cores, on_cpu

GROUPS = {
    group.__name__: group
    for group in (
        features.convolve_and_pool,
        features.svm,
        learners.sparse_autoencoder,
        learners.learners,
        scans.scans,
        networks.small_batches,
        networks.deep_cca,
        networks.perceptrons,
        dictionaries.dictionaries,
        dictionaries.transcoders,
        harvesting.harvesting,
        estimators.estimators,
        commands.commands,
        commands.small_data,
        commands.start_up,
        readers.readers,
    )
}
_HEADER = "| Work | sae-jax | Peer | Ratio | Quality, ours first |\n" + "| --- " * 5 + "|"
_DATA_DIR = flags.DEFINE_string("data_dir", None, "Folder with the real data sets.")
_ONLY = flags.DEFINE_list("only", list(GROUPS), "Groups to run.")
_OUT = flags.DEFINE_string("out", None, "A Markdown file, which gets each row as it comes.")
flags.register_validator("only", lambda names: set(names) <= set(GROUPS), f"Use {list(GROUPS)}.")


def load_data() -> Data:
    return Data(Path(_DATA_DIR.value) if _DATA_DIR.value else None)


def _machine() -> str:
    device = f"{cores()} CPU cores" if on_cpu() else jax.devices()[0].device_kind
    rates = [f"{product_rate(d) / 1e9:,.0f} GFLOP/s in {d}" for d in ("float32", "bfloat16")]
    return f"{device}, JAX {jax.__version__}, PyTorch {torch.__version__}: {' and '.join(rates)}."


def _table(data: Data, name: str, write: Callable[[str], None]) -> bool:
    """Whether the group ran to its end. One that fails must not cost the others their run."""
    group, started = GROUPS[name], time.perf_counter()
    title = (group.__doc__ or name.replace("_", " ").capitalize()).splitlines()[0].rstrip(".")
    write(f"\n### {title}\n\n{_HEADER}")
    try:
        for row in group(data):
            write(str(row))
    except Exception:
        traceback.print_exc()
        write(f"\nThe group `{name}` failed here.")
        return False
    print(f"({name} took {time.perf_counter() - started:.0f} s)", file=sys.stderr)
    return True


def report(data: Data, names: list[str]) -> bool:
    """Write a Markdown table for each group, row by row, and say whether all of them ran."""
    if on_cpu() != (peers.DEVICE == "cpu"):
        sys.exit(f"JAX is on {jax.default_backend()}, but PyTorch is on {peers.DEVICE}.")
    jax.config.update("jax_enable_compilation_cache", False)
    with contextlib.ExitStack() as stack:
        files = [sys.stdout]
        if _OUT.value:
            files.append(stack.enter_context(Path(_OUT.value).open("w", encoding="utf-8")))

        def write(text: str) -> None:
            for file in files:
                print(text, file=file, flush=True)

        write(_machine())
        ran = [_table(data, name, write) for name in names]
    return all(ran)


if __name__ == "__main__":
    app.run(lambda _: int(not report(load_data(), _ONLY.value)))
