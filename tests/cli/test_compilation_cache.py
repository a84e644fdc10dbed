import os
import re
import warnings
from pathlib import Path

import jax
import pytest
from jax.experimental.compilation_cache.compilation_cache import reset_cache

from sae_jax.cli import compilation_cache


@pytest.fixture
def folder(tmp_path, monkeypatch):
    before = jax.config.jax_compilation_cache_dir
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "sae-jax").mkdir()
    reset_cache()
    yield tmp_path / "sae-jax"
    jax.config.update("jax_compilation_cache_dir", before)
    reset_cache()


def test_an_entry_that_was_cut_short_is_written_again(folder):
    def double():
        return jax.jit(lambda x: 2 * x)(3)

    with warnings.catch_warnings(record=True) as shown:
        compilation_cache.enable()
        double()
        (entry,) = folder.glob("*lambda*-cache")
        entry.write_bytes(entry.read_bytes()[:50])
        assert double() == 6
    assert entry.stat().st_size > 50
    assert shown == []


def test_the_programs_unused_for_longest_make_room(folder, monkeypatch):
    monkeypatch.setattr(compilation_cache, "_MOST_BYTES", 250)
    for name, used, made in [("a-cache", 9, 1), ("b-cache", 2, 2), ("c-cache", 3, 3), ("x", 0, 0)]:
        (folder / name).write_bytes(bytes(100))
        os.utime(folder / name, (used, made))
    compilation_cache.enable()
    assert {path.name for path in folder.iterdir()} == {"a-cache", "c-cache", "x"}


@pytest.fixture
def traced_by(spawn, tmp_path):
    """Runs a command in a process of its own, and gives what it lowered and its scores."""

    def traced_by(command, out):
        caches = {"XDG_CACHE_HOME": str(tmp_path), "JAX_LOG_COMPILES": "1"}
        child = spawn(f"{command} --nobaseline --noreport --out={tmp_path / out}", **caches)
        log = child.communicate()[0]
        assert child.returncode == 0, log
        scores = (tmp_path / out / "results.csv").read_text().splitlines()[1].split(",")[5:7]
        return set(re.findall(r"Compiling jit\((\w+)", log)), scores

    return traced_by


@pytest.mark.slow
def test_a_command_that_ran_before_is_not_traced_again(traced_by, tmp_path):
    command = "correlate --layers=8 --components=2 --epochs=2"
    first, scores = traced_by(command, "first")
    assert "deep_cca_advance" in first
    assert traced_by(command, "second") == ({"cholesky"}, scores)

    for entry in (tmp_path / "sae-jax/programs").iterdir():
        entry.write_bytes(entry.read_bytes()[:-1])
    assert traced_by(command, "damaged") == (first, scores)
    assert traced_by(command, "mended") == ({"cholesky"}, scores)
    other, other_scores = traced_by(f"{command} --activation=tanh", "other")
    assert "deep_cca_advance" in other
    assert other_scores != scores


@pytest.mark.slow
def test_no_executable_is_kept_of_a_command_with_a_plug_in(traced_by, tmp_path):
    plugin = Path(__file__).parents[2] / "experiments/plugins/convolutional.py"
    traced_by(f"classify --plugin={plugin} --method=mlp --layers=4 --epochs=1", "run")
    assert not (tmp_path / "sae-jax/programs").exists()
