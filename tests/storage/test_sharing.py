"""What jobs on one run, and programs beside them, may do to its files."""

import os
import socket
from pathlib import Path

import pytest

import sae_jax
from sae_jax.reporting import tables
from sae_jax.storage import files
from sae_jax.storage.runs import RunFolder
from sae_jax.studies import runner


def stages_of(path, index, count):
    with (folder := RunFolder(path)).claim(index, count):
        folder.write_config({})
        return folder.stages


def test_jobs_share_results_but_not_checkpoints(tmp_path):
    first, second = (stages_of(tmp_path, index, 2) for index in range(2))
    for number, stages in enumerate([first, second]):
        stages.write("checkpoint-a", number)
    first.write("filters-a", 7)
    first.write("part-a-0", 8)
    assert "part-a-0" not in second
    first.drop("checkpoint-a")
    assert "checkpoint-a" not in first
    assert (second.read("checkpoint-a", int), second.read("filters-a", int)) == (1, 7)

    # Jobs of another split take the work up, and only a lone one may remove it.
    stages_of(tmp_path, 0, 3).drop("checkpoint-a")
    alone = stages_of(tmp_path, 0, 1)
    assert alone.read("checkpoint-a", int) == 1
    alone.drop("checkpoint-a")
    assert not list(tmp_path.glob("stages/checkpoint-*"))


def test_another_machines_partial_file_is_kept_until_it_is_old(tmp_path, monkeypatch):
    with files.scratch_for(tmp_path / "table") as own, monkeypatch.context() as patch:
        patch.setattr(socket, "gethostname", lambda: "another node")
        with files.scratch_for(tmp_path / "a") as fresh, files.scratch_for(tmp_path / "b") as old:
            patch.undo()
            for path in (own, fresh, old):
                path.touch()
            os.utime(old, (0, 0))
            with RunFolder(tmp_path).claim(0, 2):
                assert [path.exists() for path in (own, fresh, old)] == [False, True, False]


def test_a_slow_job_leaves_no_older_table_where_locks_do_not_reach(study, monkeypatch):
    def task(index):
        scan = {"ridge": [100, 0.1]}
        return study("map", method="ridge", scan=scan, task_index=index, task_count=2)

    def overtaken(results, write_all=tables._write_all):
        monkeypatch.undo()
        task(1)
        write_all(results)

    monkeypatch.setattr(tables, "_write_all", overtaken)
    folder = task(0).folder
    assert len((folder / "results.csv").read_text().splitlines()) == 3
    assert sae_jax.load(folder).settings.ridge == 0.1


@pytest.mark.parametrize("name", ["results.csv", "summary.csv"])
def test_a_table_that_is_held_open_costs_no_trial(run, monkeypatch, capsys, name):
    def replace(path, target, replace=Path.replace):
        if target.name == name:
            raise PermissionError(13, "Access is denied")
        return replace(path, target)

    command = "map --method=ridge --scan=ridge=1,2 --scan=seed=0,1"
    with monkeypatch.context() as patch:
        patch.setattr(runner, "_TABLE_SECONDS", 0)
        patch.setattr(Path, "replace", replace)
        folder = run(command, status=1).path
    assert capsys.readouterr().err.count(f"Cannot write {folder / name}: Access is denied") == 2
    assert len(sae_jax.open_run(folder).results) == 4
    assert sae_jax.load(folder).study == "map"
    assert len(run(command).rows) == 4
