"""Peak memory of one pass over 10 GB of shards: python -m experiments.learn.memory [FOLDER]."""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SHARDS, ROWS, INPUTS = 50, 65_536, 768


def main(scratch: Path) -> None:
    rng = np.random.default_rng(0)
    rows = np.float32(rng.random((ROWS, 128)) < 0.05) @ rng.standard_normal((128, INPUTS), "f4")
    (scratch / "shards").mkdir()
    for number in range(SHARDS):
        np.save(scratch / "shards" / f"{number:02}.npy", rows + rng.random(INPUTS, "f4"))
    started = time.monotonic()
    flags = [
        f"--data={scratch / 'shards'}",
        f"--out={scratch / 'run'}",
        "--hidden=256",
        "--active=8",
    ]
    subprocess.run([sys.executable, "-m", "sae_jax", "learn", *flags], check=True)
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    size, seconds = SHARDS * rows.nbytes, time.monotonic() - started
    print(f"{size / 1e9:.1f} GB of shards: {seconds:.0f} s, and a peak of {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=next(iter(sys.argv[1:]), None)) as scratch:
        main(Path(scratch))
