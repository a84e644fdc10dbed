import csv
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import hypothesis
import numpy as np
import pytest

# Workers and child processes share compiled programs, and leave the user's own cache alone.
_CACHES = tempfile.TemporaryDirectory(prefix="sae-jax-tests-")
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", f"{_CACHES.name}/jax")
os.environ["XDG_CACHE_HOME"] = _CACHES.name
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
# Tiny programs take far longer to compile than to run. `.ci/run` also uses the wheel without this.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
)

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=15, database=None
)
hypothesis.settings.load_profile("quick")


class Run:
    """A run's folder, as a user's script would read it."""

    def __init__(self, path):
        self.path = Path(path)

    @property
    def rows(self):
        with (self.path / "results.csv").open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    def column(self, name):
        return [float(row[name]) for row in self.rows]

    def weights(self, trial="best"):
        with np.load(self.path / "models" / str(trial) / "weights.npz") as arrays:
            return {name: arrays[name] for name in arrays if name != "__tree__"}

    def predictions(self, trial="best", name="predictions"):
        return np.load(self.path / "models" / str(trial) / "predictions.npz")[name]

    def assert_same_weights(self, other, trial="best", other_trial=None, **tolerance):
        mine, theirs = (
            self.weights(trial),
            other.weights(trial if other_trial is None else other_trial),
        )
        assert mine.keys() == theirs.keys()
        for name in mine:
            np.testing.assert_allclose(
                mine[name], theirs[name], **{"rtol": 0} | tolerance, err_msg=name
            )


@pytest.fixture(scope="session")
def open_run():
    return Run


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def execute():
    """The command line, in this process."""
    from sae_jax.cli.main import execute

    return lambda command: execute(command.split())


@pytest.fixture(autouse=True)
def forget_plugins():
    yield
    from sae_jax.settings import Registry

    for registry in Registry.every:
        registry.plugged.clear()


@pytest.fixture
def run(execute, tmp_path):
    """Runs a study with no baseline and no figures unless they are asked for."""

    def run(command, out="run", status=0):
        study, _, flags = command.partition(" ")
        assert execute(f"{study} --nobaseline --noreport --out={tmp_path / out} {flags}") == status
        return Run(tmp_path / out)

    return run


@pytest.fixture
def study(tmp_path):
    """`sae_jax.run`, likewise."""
    import sae_jax

    def study(name, *data, out="run", **keywords):
        quiet = {"baseline": False, "report": False}
        return sae_jax.run(name, *data, out=tmp_path / out, **quiet | keywords)

    return study


@pytest.fixture
def spawn():
    """Starts the command line in a process of its own."""
    children = []

    def spawn(command, **environment):
        child = subprocess.Popen(
            [sys.executable, "-m", "sae_jax", *command.split()],
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        children.append(child)
        return child

    yield spawn
    for child in children:
        child.kill()
        child.wait()
        child.stdout.close()


@pytest.fixture
def compilations():
    """The names of the programs that JAX lowers during the test."""
    import jax

    names = []

    def listen(event, _seconds, fun_name="", **_):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            names.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield names
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(scope="session")
def digits():
    """Byte images (1797, 8, 8) and their labels."""
    from sklearn.datasets import load_digits

    source = load_digits()
    return (source.images * 255 / 16).round().astype(np.uint8), source.target


@pytest.fixture
def save(tmp_path):
    def save(name, **arrays):
        np.savez(tmp_path / f"{name}.npz", **arrays)
        return tmp_path / f"{name}.npz"

    return save
