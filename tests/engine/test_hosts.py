"""Two processes joined by `jax.distributed`."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import sae_jax
from sae_jax.engine import cluster


@pytest.mark.slow
def test_hosts_start_stop_and_leave_together(bucket, tmp_path, save, rng):
    save("pairs", x=(x := rng.normal(size=(1500, 3))), y=2 * x)
    with socket.create_server(("127.0.0.1", 0)) as free:
        coordinator = f"127.0.0.1:{free.getsockname()[1]}"
    script = [sys.executable, Path(__file__).with_name("host_script.py")]
    # With its devices named too, JAX looks for no cluster.
    local = {"JAX_LOCAL_DEVICE_IDS": "0", "JAX_COORDINATOR_BIND_ADDRESS": coordinator}
    hosts = [
        subprocess.Popen(
            [*script, index, coordinator, tmp_path, bucket.address],
            env=os.environ | local,
            stdout=subprocess.PIPE,
        )
        for index in "01"
    ]
    try:
        first, second = (json.loads(h.communicate(timeout=120)[0].splitlines()[-1]) for h in hosts)
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]

    assert all("do not see the same" in endings["apart"] for endings in (first, second))
    assert not list(tmp_path.glob("own?/config.json"))
    assert "Host 1 could not start" in first["no data"]
    assert "none.csv" in second["no data"]
    # The first host is done early, and returns with the second one's trials.
    assert first["slow"] == second["slow"]
    assert sorted(first["slow"]) == [0, 0, 0, 1]
    assert len(bucket.read("run/results.csv").splitlines()) == 5
    assert (first["failed"], len(second["failed"])) == ("OSError: disk full", 2)
    assert first["stopped"] == second["stopped"] == "Interrupted: "
    assert len(sae_jax.open_run(tmp_path / "stopped").results) <= 2


@pytest.mark.parametrize(("visible", "gpus"), [("3", [0]), ("0,1", None), ("", None)])
def test_a_task_with_one_gpu_asks_for_its_first(monkeypatch, visible, gpus):
    calls = []
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr("jax.distributed.initialize", lambda *given: calls.append(given))
    cluster._connect("host:1", 1, 2)
    assert calls == [("host:1", 2, 1, gpus)]
