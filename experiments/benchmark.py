"""Time sae-jax beside its peers: python -m experiments.benchmark --data_dir=DIR [--only=A,B].

DIR holds cifar-10-batches-bin and mnist, and the activations gpt2 and dinov2 (see docs/learn.md).
Run it alone on the machine, with the `bench` extra.
"""

import sys
from pathlib import Path

import jax
from absl import app, flags

from experiments.benchmarks import (
    commands,
    dictionaries,
    estimators,
    features,
    learners,
    networks,
    peers,
    readers,
    scans,
)
from experiments.benchmarks.harness import Data, product_rate
from sae_jax.ops.compiler import on_cpu

GROUPS = {
    group.__name__: group
    for group in (
        features.sparse_autoencoder,
        features.convolve_and_pool,
        features.svm,
        networks.small_batches,
        networks.deep_cca,
        scans.scans,
        learners.learners,
        dictionaries.dictionaries,
        estimators.scikit_learn,
        readers.readers,
        commands.commands,
    )
}
_DATA_DIR = flags.DEFINE_string("data_dir", None, "Folder with the real data sets.")
_ONLY = flags.DEFINE_list("only", list(GROUPS), "Groups to run.")
flags.register_validator("only", lambda names: set(names) <= set(GROUPS), f"Use {list(GROUPS)}.")


def load_data() -> Data:
    return Data(Path(_DATA_DIR.value) if _DATA_DIR.value else None)


def report(data: Data, names: list[str]) -> None:
    """Print each row as it comes, and then all of them, worst ratio first."""
    if on_cpu() != (peers.DEVICE == "cpu"):
        sys.exit(f"JAX is on {jax.default_backend()}, but PyTorch is on {peers.DEVICE}.")
    jax.config.update("jax_enable_compilation_cache", False)
    rates = [f"{product_rate(d) / 1e9:,.0f} GFLOP/s in {d}" for d in ("float32", "bfloat16")]
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}: {', '.join(rates)}")
    rows = []
    for name in names:
        for row in GROUPS[name](data):
            rows.append(row)
            print(row, flush=True)
    print("\n| Work | sae-jax | Peer | Ratio | Quality |\n| --- | --- | --- | --- | --- |")
    print(*sorted(rows, key=lambda row: row.ratio), sep="\n")


if __name__ == "__main__":
    app.run(lambda _: report(load_data(), _ONLY.value))
