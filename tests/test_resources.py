"""Limits as the kernel shows them to a container, a systemd unit and a Slurm step."""

import os

import pytest

from sae_jax import resources

MIB = 2**20
V1 = "cgroup cgroup rw,memory,cpu,cpuacct"
V2 = "cgroup2 cgroup2 rw,nsdelegate"
LAYOUTS = {
    "version 2, limited above the job's own group": (
        "0::/job/step",
        f"/ MOUNT rw shared:4 - {V2}",
        {
            "job/memory.max": 600 * MIB,
            "job/memory.stat": f"anon {100 * MIB}\nfile {400 * MIB}",
            "job/cpu.max": "250000 100000",
            "job/step/memory.max": "max",
            "job/step/cpu.max": "max 100000",
            "other/memory.max": MIB,
        },
    ),
    "version 2 in a namespace": (
        "0::/",
        f"/ MOUNT rw - {V2}",
        {"memory.high": 600 * MIB, "memory.stat": f"anon {100 * MIB}", "cpu.max": "30000 10000"},
    ),
    "version 1 in a container that sees only its own subtree": (
        "4:memory:/pods/a/step\n3:cpu,cpuacct:/pods/a/step\n0::/",
        f"/pods/a MOUNT rw - {V1}",
        {
            "memory.limit_in_bytes": 600 * MIB,
            "memory.stat": f"rss 0\ntotal_rss {100 * MIB}\ntotal_cache {400 * MIB}",
            "cpu.cfs_quota_us": 300000,
            "cpu.cfs_period_us": 100000,
            "step/memory.limit_in_bytes": 2**63 - 4096,
            "step/cpu.cfs_quota_us": -1,
            "step/cpu.cfs_period_us": 100000,
        },
    ),
}


@pytest.fixture(autouse=True)
def sixty_four_cores(tmp_path, monkeypatch):
    monkeypatch.setattr(resources, "_PROCESS", tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    resources._core_quotas.cache_clear()
    yield
    resources._core_quotas.cache_clear()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_job_plans_within_its_control_groups(tmp_path, layout):
    membership, mount, limits = LAYOUTS[layout]
    mount = mount.replace("MOUNT", str(tmp_path / "tree"))
    contents = {"cgroup": membership, "mountinfo": f"1 0 8:1 / / rw - ext4 sda rw\n9 1 0:3 {mount}"}
    for name, content in (contents | {f"tree/{name}": limits[name] for name in limits}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    assert resources.cores() == 3
    assert (resources.total_memory(), resources.free_memory()) == (600 * MIB, 500 * MIB)


def test_a_system_without_control_groups_has_its_whole_machine():
    assert resources.cores() == 64
    assert resources.total_memory() >= resources.free_memory() > 100 * MIB


@pytest.mark.parametrize(
    "variables", [{"MEM_PER_NODE": 600}, {"MEM_PER_CPU": 150, "CPUS_ON_NODE": 4}]
)
def test_a_slurm_job_plans_within_its_own_memory(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert resources.total_memory() == 600 * MIB
