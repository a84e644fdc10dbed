"""Every output can be traced to its input row, and no file of the user's is lost."""

import numpy as np
import pandas as pd
import pytest

import sae_jax
from sae_jax.estimators import CCA, SVM, Mapper, PretrainedClassifier


@pytest.fixture
def frame(rng):
    numbers = pd.DataFrame(rng.normal(size=(600, 3)), columns=list("abc"))
    return numbers.assign(
        id=[f"=s{n}" for n in range(600)], kind=np.where(numbers.a > 0, "01", "1")
    )


def test_a_csv_has_a_row_for_each_input_with_its_scores(study, execute, frame, tmp_path):
    run, new = study("classify", frame, label="kind", method="linear"), frame[9::-1].copy()
    new.loc[9, list("abc")] = np.nan
    new[["c", "id", "b", "a"]].to_csv(tmp_path / "new.csv", index=False)
    for _ in range(2):  # Its own output may be replaced.
        assert execute(f"apply {run.folder} {tmp_path}/new.csv {tmp_path}/out.csv") == 0
    found = pd.read_csv(tmp_path / "out.csv", dtype={"prediction": str})
    assert list(found) == [
        "id",
        "prediction",
        "score_01",
        "score_1",
        "probability_01",
        "probability_1",
    ]
    assert list(found.id) == [f"'{name}" for name in new.id]
    assert list(found.prediction[1:]) == list(new.kind[1:])
    np.testing.assert_allclose(found.iloc[:, 2:4], run.model.scores(new), rtol=1e-5)
    np.testing.assert_allclose(found.iloc[:, 4:], run.model.probabilities(new), atol=1e-6)


def test_a_mapping_keeps_its_names_and_either_view_is_encoded(study, execute, frame, tmp_path):
    first, second = (
        frame[["id", "a", "b"]],
        frame[["id"]].assign(p=2 * frame.a, q=frame.b - frame.a),
    )
    first.to_csv(tmp_path / "first.csv", index=False)
    second.to_csv(tmp_path / "second.csv", index=False)
    run = study("map", first, data2=second[::-1], method="ridge")
    assert execute(f"apply {run.folder} {tmp_path}/first.csv {tmp_path}/out.csv") == 0
    np.testing.assert_allclose(
        pd.read_csv(tmp_path / "out.csv")[["p", "q"]], second[["p", "q"]], atol=1e-4
    )
    assert execute(f"apply {run.folder} {tmp_path}/second.csv {tmp_path}/no.csv --view=1") == 2

    run = study("correlate", first, data2=second, method="cca", out="cca")
    for view, name in enumerate(("first", "second")):
        assert (
            execute(f"apply {run.folder} {tmp_path}/{name}.csv {tmp_path}/{view}.npz --view={view}")
            == 0
        )
    np.testing.assert_allclose(
        *(np.load(tmp_path / f"{view}.npz")["features"] for view in "01"), atol=1e-3
    )


@pytest.mark.parametrize("name", ["mine.npz", "mine.csv", "edited.csv"])
def test_no_file_of_the_users_is_replaced(study, execute, tmp_path, capsys, name):
    command = f"apply {study('map', method='mean').folder} digits {tmp_path}"
    np.savez(tmp_path / "mine.npz", features=np.ones(3))
    (tmp_path / "mine.csv").write_text("id,prediction\n1,mine\n")
    assert execute(f"{command}/edited.csv") == 0
    with (tmp_path / "edited.csv").open("a") as file:
        file.write("my note\n")
    before = (tmp_path / name).read_bytes()
    assert execute(f"{command}/{name}") == 2
    assert "holds other data" in capsys.readouterr().err
    assert (tmp_path / name).read_bytes() == before


def test_estimators_and_models_match_data_frames_by_name(study, frame, rng):
    x = frame[["a", "b", "c"]].assign(sex=rng.choice(["f", "m"], 600), b=frame.b.mask(frame.c > 1))
    y, turned = frame[["b"]].assign(p=frame.a + (x.sex == "m")), x[x.columns[::-1]]
    for estimator in (SVM(svm_c=1.0, folds=0), PretrainedClassifier(method="linear")):
        assert estimator.fit(x, frame.kind).score(turned, frame.kind) > 0.97
    for estimator in (CCA(method="cca"), Mapper(method="ridge")):
        assert estimator.fit(x, y).score(turned, y[["p", "b"]]) == estimator.score(x, y) > 0.85
    model = study("classify", (x, frame.kind), method="linear").model
    assert np.mean(model.predict(turned) == frame.kind) > 0.97
    with pytest.raises(sae_jax.UsageError, match="sex"):
        model.predict(x.drop(columns="sex"))
