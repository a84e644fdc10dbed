import json
import shutil

import numpy as np
import pytest

from sae_jax import UsageError
from sae_jax.settings import SettingSpec, provenance, show
from sae_jax.studies import SUMMARIES, study_named
from sae_jax.studies.classify.settings import ClassifySettings
from sae_jax.studies.runs import expand_trials


@pytest.mark.parametrize("study", [*map(study_named, SUMMARIES)], ids=SUMMARIES)
def test_defaults_survive_the_command_line_and_json(study):
    for spec in study.settings.specs().values():
        assert spec.parse(show(spec.default)) == spec.default
    for preset in study.presets:
        for trial in expand_trials(study, {}, preset):
            assert (
                study.settings.of(json.loads(json.dumps(trial.settings.values))) == trial.settings
            )
    listed = [spec.name for step in study.settings.by_step().values() for spec in step]
    assert sorted(listed) == sorted(study.settings.specs())


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("layers", "100:50", (100, 50)),
        ("layers", "auto", None),
        ("labelled", "1e3", 1000),
        ("corruption", "0", (0.0,)),
        ("method", "MLP", "mlp"),
        ("tied", "False", False),
    ],
)
def test_parsing(name, text, value):
    assert ClassifySettings.spec(name).parse(text) == value


@pytest.mark.parametrize(
    ("name", "text"),
    [("layers", "10:"), ("epochs", "1.5"), ("epochs", "1:2"), ("dropout", "1"), ("l1", "nan"),
     ("l1", "inf"), ("epochs", "inf"), ("method", "x"), ("seed", "auto"), ("tied", "maybe")],
)  # fmt: skip
def test_impossible_values_name_their_setting(name, text):
    with pytest.raises(UsageError, match=f"^{name}="):
        ClassifySettings.spec(name).parse(text)


def test_numpy_values_become_plain_ones():
    settings = ClassifySettings(seed=np.int64(3), l2=np.float32(0.5), layers=[4, 5])
    assert (type(settings.seed), type(settings.l2), settings.layers) == (int, float, (4, 5))


def test_scans_override_flags_and_flags_override_presets():
    given, scan = {"layers": 7, "epochs": 2}, {"epochs": [3]}
    (trial,) = expand_trials(study_named("classify"), given, "mohammadi", ["dnn2"], scan)
    assert (trial.settings.layers, trial.settings.epochs, trial.settings.batch_size) == (
        (7,),
        3,
        10,
    )


def test_random_points_follow_the_seed():
    def drawn(seed):
        trials = expand_trials(
            study_named("map"), {"seed": seed}, scan={"l2": "log(1e-6,1)"}, random=3
        )
        return [trial.settings.l2 for trial in trials]

    assert drawn(1) == drawn(1)
    assert not set(drawn(1)) & set(drawn(2))


@pytest.mark.parametrize("text", ["Qwen/Qwen2.5", "h.2.MLP:input"])
def test_free_text_is_kept_as_it_is_typed(text):
    assert SettingSpec("model", "", str).parse(text) == text


@pytest.mark.parametrize(
    ("part", "is_other"), [("reporting/metrics.py", True), ("cli/main.py", False)]
)
def test_an_edit_that_could_change_a_score_is_other_code(part, is_other, tmp_path, monkeypatch):
    shutil.copytree(provenance._PACKAGE, copy := tmp_path / "sae_jax")
    monkeypatch.setattr(provenance, "_PACKAGE", copy)
    before = provenance.package_digest.__wrapped__()
    (copy / part).write_text((copy / part).read_text() + "EDITED = 1\n")
    assert (provenance.package_digest.__wrapped__() != before) == is_other
