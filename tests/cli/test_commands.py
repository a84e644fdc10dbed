import json
import re

import pytest

from sae_jax.studies import SUMMARIES, study_named


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("features --hiden=3", "Did you mean: hidden"),
        ("features --layers=3", "Unknown command line flag"),
        ("features hidden=3", "not a flag"),
        ("features --rho=1.5", "above 0 and below 1"),
        ("features --scan=rho=0.1,0", "above 0 and below 1"),
        ("features --scan=patch_size=3,9", "larger than the 8x8"),
        ("features --patch_size=8 --pool=2", "finer than the 1x1"),
        ("features --folds=0", "Give --svm_c"),
        ("features --train_size=99999", "more than the 1,438"),
        ("features --hidden=100000000", "GB. Lower --hidden"),
        ("features --learner=kmeans --scan=rho=0.1,0.2", "No trial reads rho"),
        ("features --scan=threshold=0.1,0.2", "No trial reads threshold"),
        ("features --solver=lbfgs --scan=batch_size=10,20", "No trial reads batch_size"),
        ("classify --method=mlp --scan=corruption=0.1,0.2", "No trial reads corruption"),
        ("classify --scan=rho=0.1,0.2", "No trial reads rho"),
        ("correlate --scan=correlation_weight=1,2", "No trial reads correlation_weight"),
        ("map --method=ridge --scan=dropout=0.3", "No trial reads dropout"),
        ("features --plugin=nowhere.py", "not a Python file"),
        ("features --preset=ramish", "Choose from ramesh"),
        ("features --data=nowhere", "nowhere"),
        ("features --flagfile=nowhere", "nowhere"),
        ("features --image_size=big", "HEIGHT:WIDTH"),
        ("features --task_index=2 --task_count=2", "from 0"),
        ("classify --preset=mohammadi --only=anm", "the trials are ann"),
        ("classify --layers=8:8 --corruption=0.1:0.2:0.3", "one per layer"),
        ("classify --labelled=5000", "more than the 1,151"),
        ("correlate --components=33", "narrowest view has 32"),
        ("correlate --components=20 --batch_size=20", "Raise it above 40"),
        ("map --method=ae_dcca --layers=100 --labelled=150", "more pairs"),
        ("map --method=correlated_ae --layers=100 --correlation_batch=20", "Raise it above 200"),
    ],
)
def test_mistakes_get_status_2_before_anything_is_written(run, capsys, command, message):
    refused = run(command, status=2)
    error = capsys.readouterr().err
    assert message in error
    assert len(error) < 300
    assert not refused.path.exists()


@pytest.mark.parametrize(
    "command", ["fetures", "report", "report nowhere", "apply nowhere digits x.npz"]
)
def test_misused_commands(execute, command):
    assert execute(command) == 2


@pytest.mark.parametrize(
    ("command", "listed"), [("", "correlate"), ("map", "--ridge"), ("apply", "--view")]
)
def test_help_imports_no_array_library(spawn, command, listed):
    shown = spawn(f"{command} --help", PYTHONPROFILEIMPORTTIME="1").communicate()[0]
    assert f" {listed} " in shown
    assert not re.search(r"\| +(jax|numpy)$", shown, re.M)


def test_help_lists_one_study_by_step(execute, capsys):
    assert execute("map --help") == 0
    text = capsys.readouterr().out
    assert text.index("Pre-training:") < text.index("--corruption") < text.index("Training:")
    assert "--patch_size" not in text


def test_presets_are_listed_with_their_figures(execute, capsys):
    assert execute("presets") == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[:2] for line in lines] == [
        [s.name, p] for s in map(study_named, SUMMARIES) for p in s.presets
    ]
    assert not any("TODO" in line for line in lines)


def test_a_flagfile_is_recorded_in_full(run, tmp_path):
    (tmp_path / "flags").write_text(
        "# a comment\n--method=ridge\n--notied\n--scan=labelled=50,100\n"
    )
    config = json.loads((run(f"map --flagfile={tmp_path}/flags").path / "config.json").read_text())
    assert [trial["settings"]["labelled"] for trial in config["trials"]] == [50, 100]
    assert config["settings"]["tied"] is False
    assert config["data"]["fingerprint"]
    assert config["versions"]["jax"]
