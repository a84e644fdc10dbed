import numpy as np
import pytest

from sae_jax import UsageError
from sae_jax.settings import show, specs
from sae_jax.studies import STUDIES

CLASSIFY = STUDIES["classify"].settings


@pytest.mark.parametrize("study", STUDIES.values(), ids=STUDIES)
def test_defaults_survive_the_command_line_and_json(study):
    for spec in specs(study.settings).values():
        assert spec.parse(show(spec.default)) == spec.default
    for preset in study.presets:
        for trial in study.trials(preset, [], {}):
            assert study.settings(**trial.settings.to_json()) == trial.settings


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
    assert CLASSIFY.spec(name).parse(text) == value


@pytest.mark.parametrize(
    ("name", "text"),
    [("layers", "10:"), ("epochs", "1.5"), ("epochs", "1:2"), ("dropout", "1"), ("l1", "nan"),
     ("l1", "inf"), ("epochs", "inf"), ("method", "x"), ("seed", "auto"), ("tied", "maybe")],
)  # fmt: skip
def test_impossible_values_name_their_flag(name, text):
    with pytest.raises(UsageError, match=f"--{name}="):
        CLASSIFY.spec(name).parse(text)


def test_numpy_values_become_plain_ones():
    settings = CLASSIFY(seed=np.int64(3), l2=np.float32(0.5), layers=[4, 5])
    assert (type(settings.seed), type(settings.l2), settings.layers) == (int, float, (4, 5))


def test_scans_override_flags_and_flags_override_presets():
    flags, points = {"layers": 7, "epochs": 2}, [{"epochs": 3}]
    (trial,) = STUDIES["classify"].trials("mohammadi", ["dnn2"], flags, points)
    assert (trial.settings.layers, trial.settings.epochs, trial.settings.batch_size) == (
        (7,),
        3,
        10,
    )
