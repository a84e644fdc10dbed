import os
import warnings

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
