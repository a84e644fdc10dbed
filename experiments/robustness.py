"""Kill a scan at random moments, and measure a scan's memory: python -m experiments.robustness."""

import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from absl import app, flags

_KILLS = flags.DEFINE_integer("kills", 50, "Kills to deal out.")
_GRIDS = flags.DEFINE_list("grids", ["10", "1000"], "Scan sizes whose memory to measure.")
_COMMAND = [
    sys.executable,
    "-m",
    "sae_jax",
    "classify",
    "--layers=16",
    "--nobaseline",
    "--noreport",
]
_KILLED = ["--pretrain_epochs=20", "--epochs=40", "--scan=seed=range(6)", "--scan=dropout=0,0.1"]


def start(out: Path, *settings: str, **environment: str) -> subprocess.Popen:
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        [*_COMMAND, f"--out={out}", *settings],
        stdout=quiet,
        stderr=quiet,
        env=os.environ | environment,
    )


def stored(out: Path) -> dict[str, bytes]:
    arrays = {}
    for path in out.glob("models/[0-9]*/*.npz"):
        with np.load(path) as file:
            arrays |= {f"{path.relative_to(out)}/{name}": file[name].tobytes() for name in file}
    return arrays


def kills(scratch: Path, count: int) -> None:
    """Each kill comes a random time after the job has opened its folder."""
    chance, dealt, runs = random.Random(0), 0, 0
    options = [*_KILLED, "--chunk=4", "--checkpoint_seconds=0.05"]
    if start(scratch / "undisturbed", *options).wait():
        sys.exit("The undisturbed run failed.")
    expected = stored(scratch / "undisturbed")
    while dealt < count:
        out, runs, status = scratch / f"killed{runs}", runs + 1, -1
        while status:
            before, launched, child = stored(out), time.time(), start(out, *options)
            config = out / "config.json"
            while child.poll() is None and not (
                config.exists() and config.stat().st_mtime > launched
            ):
                time.sleep(0.01)
            if dealt < count:
                time.sleep(chance.uniform(0, 2))
                child.kill()
            status = child.wait()
            dealt += status < 0
            if status > 0 or not before.items() <= stored(out).items():
                sys.exit(f"After {dealt} kills, the job failed or a stored trial changed.")
        if stored(out) != expected:
            sys.exit(f"After {dealt} kills, the results differ from an undisturbed run's.")
    print(f"{dealt} kills over {runs} runs: all {len(expected)} stored arrays equal, bit for bit.")


def memory(scratch: Path, trials: int) -> None:
    settings = ["--method=mlp", "--epochs=5", f"--scan=learning_rate=log(0.001,0.1,{trials})"]
    started, cold = time.monotonic(), {"JAX_ENABLE_COMPILATION_CACHE": "false"}
    child = start(scratch / f"grid{trials}", *settings, **cold)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"The scan of {trials} trials failed.")
    print(f"{trials} trials: {usage.ru_maxrss / 1024:.0f} MiB, {time.monotonic() - started:.0f} s")


def main(_: list[str]) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        if _KILLS.value:
            kills(Path(scratch), _KILLS.value)
        for trials in _GRIDS.value:
            memory(Path(scratch), int(trials))


if __name__ == "__main__":
    app.run(main)
