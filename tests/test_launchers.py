"""The cluster scripts, with stand-ins for the clusters' own commands."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

EXPERIMENTS = Path(__file__).parents[1] / "experiments"
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="they are bash scripts")


def launch(tmp_path, script, arguments, commands, **environment):
    for name, body in commands.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment |= {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = ["bash", EXPERIMENTS / script, *arguments]
    return subprocess.check_output(command, env=os.environ | environment, cwd=tmp_path, text=True)


def test_an_arrays_task_runs_as_a_step_which_slurms_signals_reach(tmp_path):
    slurm = {"ARRAY_TASK_ID": "7", "ARRAY_TASK_MIN": "5", "ARRAY_TASK_COUNT": "4"}
    slurm = {f"SLURM_{name}": value for name, value in (slurm | {"CPUS_PER_TASK": "3"}).items()}
    step = launch(tmp_path, "slurm.sbatch", ["map", "a b"], {"srun": 'printf "%s|" "$@"'}, **slurm)
    assert step == "--ntasks=1|--cpus-per-task=3|sae-jax|map|a b|--task_index=2|--task_count=4|"
    assert "--signal=TERM@" in (EXPERIMENTS / "slurm.sbatch").read_text()


def write_wheel(path, upload):
    code = f"import os, sys; print({upload}, os.environ['TFDS_DATA_DIR'], sys.argv[1:])"
    contents = {
        "sae_jax-1.data/scripts/sae-jax": f"#!{sys.executable}\n{code}\n",
        "sae_jax-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: sae-jax\nVersion: 1\n",
        "sae_jax-1.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n",
        "sae_jax-1.dist-info/RECORD": "",
    }
    with zipfile.ZipFile(path, "w") as wheel:
        for name, content in contents.items():
            (entry := zipfile.ZipInfo(name)).external_attr = 0o100755 << 16
            wheel.writestr(entry, content)


@pytest.mark.slow
def test_a_tpu_vm_runs_the_latest_upload_of_one_version(tmp_path):
    commands = {
        "python3": 'cp built/*.whl "$7"',
        "gcloud": 'if [[ $4 == scp ]]; then cp "$5" .; else bash -c "${8#--command=}"; fi',
        "make-venv": f'{sys.executable} "$@" --without-pip && cp pip "$3/bin"',
        "pip": f'{sys.executable} -m pip --python sae-jax-env "$@" --no-index',
    }
    (tmp_path / "built").mkdir()
    environment = {"TPU_PYTHON": "make-venv", "TFDS_DATA_DIR": "a b"}
    arguments = ["vm", "zone", "map", "--scan=l2=log(1,2,3)"]
    for upload in range(2):
        write_wheel(tmp_path / "built/sae_jax-1-py3-none-any.whl", upload)
        printed = launch(tmp_path, "tpu_vm.sh", arguments, commands, **environment)
        assert printed == f"{upload} a b {[*arguments[2:], '--distributed']}\n"
