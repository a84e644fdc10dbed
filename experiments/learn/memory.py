"""Peak memory of learn and apply on 10 GB: python -m experiments.learn.memory [FOLDER]."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

SHARDS, ROWS, INPUTS = 50, 65_536, 768


def measure(*command: str) -> None:
    started = time.monotonic()
    job = subprocess.Popen([sys.executable, "-m", "sae_jax", *command])
    _, status, usage = os.wait4(job.pid, 0)
    seconds, peak = time.monotonic() - started, usage.ru_maxrss * 1024
    print(f"{command[0]}: status {status}, {seconds:.0f} s, and a peak of {peak / 1e9:.2f} GB")


def main(scratch: Path) -> None:
    rng = np.random.default_rng(0)
    rows = np.float32(rng.random((ROWS, 128)) < 0.05) @ rng.standard_normal((128, INPUTS), "f4")
    (scratch / "shards").mkdir()
    for number in range(SHARDS):
        np.save(scratch / "shards" / f"{number:02}.npy", rows + rng.random(INPUTS, "f4"))
    size, shards, run = SHARDS * rows.nbytes, scratch / "shards", scratch / "run"
    print(f"{size / 1e9:.1f} GB of shards")
    measure("learn", f"--data={shards}", f"--out={run}", "--hidden=256", "--active=8")
    measure("apply", str(run), str(shards), str(scratch / "codes.npz"))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=next(iter(sys.argv[1:]), None)) as scratch:
        main(Path(scratch))
