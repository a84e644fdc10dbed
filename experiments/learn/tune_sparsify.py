"""sparsify's validation FVU and time under several optimisers, for the benchmark's `CASES`.

python -m experiments.learn.tune_sparsify SHARDS HIDDEN OPTIMIZER,RATE,STEPS[,DECAY] ...
"""

import functools
import sys
from pathlib import Path

from experiments.benchmarks import dictionary_peers as peers
from experiments.benchmarks.dictionaries import ACTIVE, BATCH, in_memory, shards_of
from experiments.benchmarks.harness import timed
from sae_jax.kernels.compiler import bfloat16_is_faster


def main(shards: str, hidden: str, *candidates: str) -> None:
    data = shards_of(Path(shards))
    rows, validation = in_memory(data, data.validation)
    sizes = {"hidden": int(hidden), "active": ACTIVE, "batch_size": BATCH}
    for candidate in candidates:
        optimizer, rate, steps, decay = f"{candidate},0.5".split(",")[:4]
        recipe = {"optimizer": optimizer, "rate": float(rate), "decay": float(decay)}
        train = functools.partial(peers.train_sparsify, *rows, steps=int(steps), **sizes, **recipe)
        seconds, rebuild = timed(functools.partial(train, bfloat16=bfloat16_is_faster()))
        print(f"{candidate}: FVU {peers.unexplained(rebuild, *validation):.4f} in {seconds:.0f} s")


if __name__ == "__main__":
    main(*sys.argv[1:])
