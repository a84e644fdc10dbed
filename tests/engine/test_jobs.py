"""Scans as batch jobs: real processes, signals, devices and hosts."""

import contextlib
import errno
import functools
import os
import random
import signal
import time

import numpy as np
import pytest

from sae_jax.cli.main import execute
from sae_jax.storage.runs import RunFolder
from sae_jax.storage.stages import FolderStore

SCAN = (
    "classify --layers=16 --pretrain_epochs=20 --epochs=40 --dropout=0.1 --nobaseline --noreport "
    "--scan=learning_rate=0.001,0.003,0.01,0.02,0.03 --data=digits.npz"
)


@pytest.fixture(scope="module", autouse=True)
def beside_the_data(tmp_path_factory, digits):
    """A file spares each child process the import of scikit-learn."""
    with contextlib.chdir(tmp_path_factory.mktemp("data")):
        np.savez("digits.npz", x=digits[0], y=digits[1])
        yield


@pytest.fixture(scope="module")
def reference(tmp_path_factory, open_run):
    """Runs each command once, undisturbed, for all tests that compare with it."""

    @functools.cache
    def reference(command):
        out = tmp_path_factory.mktemp("undisturbed")
        assert execute([*command.split(), f"--out={out}"]) == 0
        return open_run(out)

    return reference


@pytest.fixture
def undisturbed(reference):
    return reference(SCAN)


def assert_same_run(found, expected, **tolerance):
    assert [row["learning_rate"] for row in found.rows] == [
        r["learning_rate"] for r in expected.rows
    ]
    for trial in range(5):
        found.assert_same_weights(expected, trial, **tolerance)
    assert found.column("test_accuracy") == pytest.approx(
        expected.column("test_accuracy"), abs=0.006
    )


def wait_for(child, folder, pattern):
    deadline = time.monotonic() + 120
    while child.poll() is None and not any(folder.glob(pattern)):
        assert time.monotonic() < deadline
        time.sleep(0.005)


def finish(child, status=0):
    output, _ = child.communicate(timeout=180)
    assert child.returncode == status, output
    return output


@pytest.mark.slow
def test_kills_change_nothing(spawn, run, undisturbed, tmp_path):
    chance, killed = random.Random(0), 0
    for pattern in ("stages/checkpoint-*", "stages/pretrain-*", "models/1"):
        child = spawn(f"{SCAN} --checkpoint_seconds=0 --out={tmp_path / 'run'}")
        wait_for(child, tmp_path / "run", pattern)
        time.sleep(chance.uniform(0, 0.1))
        child.kill()
        killed += child.wait() == -signal.SIGKILL
    assert killed >= 2
    assert_same_run(run(SCAN), undisturbed)
    assert not list((tmp_path / "run").rglob("*.partial"))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_exits(run, reference, tmp_path, monkeypatch, capsys, number):
    command, signals = f"{SCAN} --method=mlp --chunk=5", [number]

    def write_and_signal(store, name, value, write=FolderStore.write):
        write(store, name, value)
        if name.startswith("checkpoint") and signals:
            os.kill(os.getpid(), signals.pop())

    monkeypatch.setattr(FolderStore, "write", write_and_signal)
    run(f"{command} --checkpoint_seconds=0", status=128 + number)
    assert "same command continues" in capsys.readouterr().err
    assert any((tmp_path / "run").glob("stages/checkpoint-*"))
    # The width is stored, so the resumed job keeps it without being told.
    assert_same_run(run(command.replace("--chunk=5", "")), reference(command))
    assert not any((tmp_path / "run").glob("stages/checkpoint-*"))


def test_the_program_ends_soon_after_sigterm_inside_one_long_call(spawn, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import pathlib, time, concurrent.futures, numpy\n"
        "def eigh(*_):\n"
        "    pathlib.Path(__file__).with_name('slow.busy').touch()\n"
        "    concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 60).result()\n"
        "numpy.linalg.eigh = eigh\n"
    )
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    child = spawn(f"map --method=ridge --data=digits.npz --out={tmp_path}/run", PYTHONPATH=path)
    wait_for(child, tmp_path, "slow.busy")
    child.terminate()
    started = time.monotonic()
    assert "same command continues" in finish(child, 128 + signal.SIGTERM)
    assert time.monotonic() - started < 10


@pytest.mark.parametrize("writes", [0, 3, 14])
def test_a_full_disk_loses_nothing(run, undisturbed, monkeypatch, capsys, writes):
    allowed = iter(range(writes))

    def fsync(_):
        if next(allowed, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        run(SCAN, status=1)
    assert "No space left" in capsys.readouterr().err
    assert_same_run(run(SCAN), undisturbed)


@pytest.mark.slow
def test_an_uneven_grid_on_eight_devices(spawn, undisturbed, tmp_path, open_run):
    flags = "--scan=seed=0,1 --chunk=2"
    finish(spawn(f"{SCAN} {flags} --out={tmp_path}", JAX_NUM_CPU_DEVICES="8"))
    sharded = open_run(tmp_path)
    assert len(RunFolder(tmp_path).config()["devices"]) == 8
    assert len(sharded.rows) == 10
    sharded.assert_same_weights(undisturbed, 0, atol=2e-3)
    expected = undisturbed.column("test_accuracy")
    assert sharded.column("test_accuracy")[::2] == pytest.approx(expected, abs=0.015)


@pytest.mark.slow
def test_two_processes_merge_into_one_table(spawn, undisturbed, tmp_path, open_run):
    flags = f"--task_count=2 --out={tmp_path}"
    for child in [spawn(f"{SCAN} {flags} --task_index={index}") for index in range(2)]:
        assert "\r" not in finish(child)
    assert_same_run(open_run(tmp_path), undisturbed)
    assert sum(open_run(tmp_path).column("selected")) == 1


@pytest.mark.parametrize(
    "flags", ["", "--task_index=0 --task_count=2", "--task_index=1 --task_count=3"]
)
def test_a_job_that_was_not_launched_with_it_is_refused(run, tmp_path, capsys, flags):
    with RunFolder(tmp_path / "run").claim(0, 2):
        run(f"{SCAN} {flags}", status=2)
    assert "Another job" in capsys.readouterr().err
