"""Three views of the same samples, with confounds, counts, drift and views that are missing."""

import xml.etree.ElementTree as ElementTree
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression
from sklearn.metrics import balanced_accuracy_score, log_loss, r2_score, roc_auc_score

import sae_jax
from sae_jax import UsageError
from sae_jax.data import Source, load_paired
from sae_jax.data.schemas.table import JoinedSchema, TableSchema

ROWS = 90
_rng = np.random.default_rng(0)
IDS = [f"s{n}" for n in range(ROWS)]
FACTORS = _rng.normal(size=(ROWS, 2))
SHEET = pd.DataFrame(
    {
        "kind": np.where(FACTORS[:, 0] > 0, "high", "low"),
        "batch": _rng.integers(1, 4, ROWS),
        "age": _rng.normal(50, 10, ROWS).round(1),
    },
    IDS,
)


def _view(name, width):
    """Its first four columns follow one factor, and the next four a weaker one."""
    x = 0.6 * _rng.normal(size=(ROWS, width))
    x[:, :8] += (FACTORS * [1, 0.8]).repeat(4, axis=1)
    return pd.DataFrame(x, IDS).add_prefix(name)


VIEWS = {name: _view(name, width) for name, width in {"rna": 30, "mir": 20, "pro": 12}.items()}
PARTIAL = VIEWS | {
    "rna": VIEWS["rna"][10:],
    "pro": VIEWS["pro"][:60].sample(frac=1, random_state=0),
}


def table(run, name):
    return pd.read_csv(run.folder / f"{name}.csv")


@pytest.fixture(scope="module")
def sparse(tmp_path_factory):
    given = {"method": "sparse", "components": 3, "baseline": False}
    out = tmp_path_factory.mktemp("run")
    return sae_jax.run("correlate", views=PARTIAL, sheet=SHEET, out=out, **given)


def test_held_out_scores_are_those_of_the_printed_components(sparse):
    scores = table(sparse, "scores").pivot(
        index="id", columns=["view", "component"], values="score"
    )
    for name, view in PARTIAL.items():
        own = pd.DataFrame(sparse.model.features(view, view=name), view.index, [1, 2, 3])
        assert {*scores[name].dropna().index} == {*view.index}
        assert (scores[name].corrwith(own)[:2] > 0.9).all()
    pairs = [
        scores[a].corrwith(scores[b]) for a, b in (("rna", "mir"), ("rna", "pro"), ("mir", "pro"))
    ]
    components = table(sparse, "components")
    np.testing.assert_allclose(components.correlation, np.mean(pairs, axis=0), atol=1e-4)
    assert sparse.results[0]["test_correlation"] == pytest.approx(components.correlation.sum())
    assert (components.p_value < 0.05).tolist() == [True, True, False]


def test_the_true_columns_have_weights_and_are_stable(sparse):
    loadings = table(sparse, "loadings").query("component < 3")
    kept = loadings[loadings.weight != 0].groupby(["view", "component"]).size()
    assert (kept == sparse.results[0]["chosen_keep"]).all()
    number = loadings.column.str[3:].astype(int)
    is_true = number // 4 == loadings.component - 1
    assert loadings.stability[is_true].min() > 0.8
    assert loadings.stability[number >= 8].mean() < 0.25


def test_the_report_names_the_sheets_column_and_draws_by_it(sparse):
    assert any(line.startswith("The column kind explains") for line in sparse.findings)
    assert not any("age" in line or "batch" in line for line in sparse.findings)
    drawing = ElementTree.parse(sparse.folder / "figures/samples_3.svg")
    assert {"high", "low", "Samples in pro"} <= {node.text for node in drawing.iter()}


@pytest.mark.parametrize(
    "given",
    [
        {"method": "pls"},
        pytest.param({"method": "dcca", "layers": 16, "epochs": 100}, marks=pytest.mark.slow),
        pytest.param(
            {"method": "correlated_ae", "layers": 16, "epochs": 100}, marks=pytest.mark.slow
        ),
        pytest.param({"solver": "lbfgs", "layers": 8, "l2": 0.03}, marks=pytest.mark.slow),
    ],
)
def test_every_method_takes_three_views_of_which_some_are_missing(study, rng, given):
    factors = rng.normal(size=(800, 2))
    whole = {name: factors @ rng.normal(size=(2, 8)) + rng.normal(size=(800, 8)) for name in "abc"}
    views = {name: np.where(rng.random((800, 1)) < 0.2, np.nan, x) for name, x in whole.items()}
    run = study("correlate", views=views, components=2, **given)
    assert run.results[0]["test_correlation"] > 1.4
    assert run.model.features(whole["c"], view="c").shape == (800, 2)


def test_a_missing_view_is_no_copy_of_another():
    data = load_paired(Source(views=PARTIAL), test_folds=None, has_target=False)
    assert len({*data.train.groups}) == len(data.train) == ROWS
    assert [schema.shape for schema in data.schemas] == [(30,), (20,), (12,)]


def test_a_batch_alone_is_found_named_and_removed(study, rng):
    effects = rng.normal(size=(2, 4, 20))
    views = {
        n: pd.DataFrame(2 * own[SHEET.batch] + rng.normal(size=(ROWS, 20)), IDS).add_prefix(n)
        for n, own in zip("ab", effects, strict=True)
    }
    given = {"views": views, "sheet": SHEET, "method": "cca", "components": 1}
    run = study("correlate", **given)
    assert run.results[0]["test_correlation"] > 0.9
    assert "pass --confounds=batch" in str(run)
    (row,) = study("correlate", confounds=["batch"], out="removed", **given).results
    assert row["significant_components"] == 0
    assert row["test_correlation_low"] < 0 < row["test_correlation_high"]


def test_confounds_are_fitted_on_each_folds_training_rows():
    source = Source(views=VIEWS, sheet=SHEET, confounds=["Batch", "age"])
    design = pd.get_dummies(SHEET[["batch", "age"]], columns=["batch"]).astype(float)
    data = load_paired(source, test_folds=5, has_target=False)
    for fold in (data.folds[0], data.folds[4]):
        train, test = fold.train.ids, fold.test.ids
        line = LinearRegression().fit(design.loc[train], VIEWS["mir"].loc[train])
        expected = VIEWS["mir"].loc[test] - line.predict(design.loc[test])
        np.testing.assert_allclose(
            fold.test.y, expected + VIEWS["mir"].loc[train].mean(), atol=1e-8
        )


def test_a_mapping_needs_its_confounds_and_puts_their_effect_back(study, execute, tmp_path, capsys):
    target = VIEWS["pro"].iloc[:, :5].add(SHEET.age, axis=0) * [1000, 1000, 1, 1, 1]
    given = {"data2": target, "sheet": SHEET, "confounds": "age", "method": "ridge"}
    run = study("map", VIEWS["rna"], **given)
    model = sae_jax.load(run.folder)
    assert r2_score(target, model.predict(VIEWS["rna"], confounds=SHEET)) > 0.99
    np.testing.assert_allclose(
        model.predict(VIEWS["rna"].join(SHEET)),
        model.predict(VIEWS["rna"].to_numpy(), confounds={"age": SHEET.age.to_numpy()}),
    )
    with pytest.raises(UsageError, match="removes the effect of 'age'"):
        model.predict(VIEWS["rna"])
    assert "pro0 and pro1 make up" in str(run) or "pro1 and pro0 make up" in str(run)

    for name, frame in {"x": VIEWS["rna"], "y": target[::-1], "sheet": SHEET[::-1]}.items():
        frame.to_csv(tmp_path / f"{name}.csv")
    command = f"apply {run.folder} {tmp_path}/x.csv {tmp_path}/out.csv"
    assert execute(command) == 2
    assert execute(f"{command} --sheet={tmp_path}/sheet.csv --data2={tmp_path}/y.csv") == 0
    written = pd.read_csv(tmp_path / "out.csv", index_col=0)
    np.testing.assert_allclose(written, model.predict(VIEWS["rna"], confounds=SHEET), rtol=1e-5)
    assert (
        f"the mse is {np.mean((written - target).to_numpy() ** 2):.4g}" in capsys.readouterr().out
    )


def test_each_target_gets_its_own_r2(study):
    run = study("map", VIEWS["rna"], data2=VIEWS["pro"], method="ridge")
    with np.load(run.folder / "models/best/predictions.npz") as held:
        truth = VIEWS["pro"].loc[held["ids"]]
        expected = r2_score(truth, held["predictions"], multioutput="raw_values")
    np.testing.assert_allclose(
        table(run, "targets").set_index("target").r2[truth.columns], expected
    )
    assert run.results[0]["test_r2"] == pytest.approx(expected.mean())


@pytest.mark.parametrize("transform", ["log", "clr"])
def test_counts_are_freed_of_their_depth_and_a_model_does_the_same(study, rng, transform):
    depths = rng.lognormal(5, 1, (ROWS, 1))
    views = {n: rng.poisson(depths * rng.dirichlet(np.ones(30) * 3, ROWS)) for n in "ab"}
    given = {"views": views, "method": "cca", "components": 1}
    assert study("correlate", **given).results[0]["test_correlation"] > 0.8
    run = study("correlate", transform=transform, out="freed", **given)
    assert run.results[0]["significant_components"] == 0
    data = load_paired(Source(views=views, transform=transform), test_folds=None, has_target=False)
    converted = sae_jax.load(run.folder).schema(1).convert(views["b"])
    np.testing.assert_allclose(converted[data.train.numbers], data.train.y, atol=1e-9)


def test_a_composition_gets_its_centred_log_ratios(rng):
    shares, others = rng.dirichlet(np.ones(5), ROWS), rng.normal(size=(ROWS, 3))
    data = load_paired(
        Source(views={"a": shares, "b": others}, transform="a=clr"), has_target=False
    )
    logs = np.log(shares[data.train.numbers])
    np.testing.assert_allclose(data.train.x, logs - logs.mean(axis=1, keepdims=True))
    with pytest.raises(UsageError, match="is for counts and amounts"):
        load_paired(Source(views={"a": shares, "b": others}, transform="clr"), has_target=False)


@pytest.mark.slow
def test_unrelated_random_walks_are_rarely_significant_and_related_ones_are(study, rng):
    def found(x, y, out):
        return study("correlate", x, data2=y, method="cca", components=1, out=out)

    walks = rng.normal(size=(12, 2, 600, 3)).cumsum(axis=2)
    runs = [found(*pair, f"{n}") for n, pair in enumerate(walks)]
    assert sum(run.results[0]["significant_components"] for run in runs) <= 2
    assert all((run.results[0]["test_correlation_high"] or 0) <= 1 for run in runs)
    assert sum("95% interval" not in run.findings[0] for run in runs) >= 10
    related = found(walks[0, 0], walks[0, 0] + walks[0, 1], "related")
    assert related.results[0]["significant_components"] == 1
    smooth = found(*walks[1].cumsum(axis=1), "smooth")
    assert smooth.results[0]["significant_components"] is None
    assert "changes drift too" in str(smooth)


def test_a_named_file_is_one_view_and_an_unnamed_one_has_them_all(tmp_path):
    views = {name: replace(TableSchema.numbered(3), vector=name) for name in ("rna", "mir")}
    schema, path = JoinedSchema.of(views, takes_any=True), tmp_path / "new.npz"
    path.touch()
    assert schema.places(f"mir={path}") == {"mir": str(path)}
    assert schema.places(path) == {"rna": str(path), "mir": str(path)}


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    given = {"sheet": SHEET, "label": "kind", "keep": 4, "baseline": False, "report": False}
    return sae_jax.run("classify", views=PARTIAL, out=tmp_path_factory.mktemp("run"), **given)


def test_a_sparse_classifier_reads_only_the_columns_that_it_lists(classifier, rng):
    listed = table(classifier, "columns")
    assert {*listed.column} == {f"{name}{n}" for name in VIEWS for n in range(4)}
    assert listed.stability.min() > 0.7 and (listed.weight_high > 0).all()
    for names in (["rna"], ["pro", "mir"], [*VIEWS]):
        given = {name: VIEWS[name] for name in names}
        noisy = {
            n: x + 0.3 * rng.normal(size=x.shape) * ~x.columns.isin(listed.column)
            for n, x in given.items()
        }
        expected = classifier.model.probabilities(given)
        np.testing.assert_allclose(classifier.model.probabilities(noisy), expected, atol=1e-6)
        assert np.mean(classifier.model.predict(given) == SHEET.kind) > 0.8
    with pytest.raises(UsageError, match="any of the views rna, mir, pro"):
        classifier.model.predict({"dna": VIEWS["rna"]})


def test_every_sample_has_held_out_probabilities_and_they_give_the_auc(classifier):
    scores = table(classifier, "scores").set_index("id")
    assert scores.label.sort_index().equals(SHEET.kind.sort_index())
    area = roc_auc_score(scores.label == "low", scores.probability_low)
    assert classifier.results[0]["test_auc"] == pytest.approx(area, abs=1e-3)
    assert log_loss(scores.label, scores[["probability_high", "probability_low"]]) < 0.3


def test_apply_joins_whichever_views_there_are_and_scores_them(
    classifier, execute, tmp_path, capsys
):
    for name, frame in {"rna": PARTIAL["rna"], "pro": PARTIAL["pro"], "sheet": SHEET}.items():
        frame.to_csv(tmp_path / f"{name}.csv")
    views = f"pro={tmp_path}/pro.csv,{tmp_path}/rna.csv"
    command = f"apply {classifier.folder} {views} {tmp_path}/out.csv --sheet={tmp_path}/sheet.csv"
    assert execute(f"{command} --label=kind") == 0
    found = pd.read_csv(tmp_path / "out.csv", index_col=0).loc[IDS]
    aligned = {name: PARTIAL[name].reindex(IDS) for name in ("rna", "pro")}
    np.testing.assert_allclose(
        found[["probability_high", "probability_low"]],
        classifier.model.probabilities(aligned),
        atol=1e-5,
    )
    balanced = balanced_accuracy_score(SHEET.kind, found.prediction)
    assert f"The balanced accuracy is {balanced:.1%}" in capsys.readouterr().out
    assert execute(f"{command} --label=batch") == 2


@pytest.mark.parametrize(
    "given",
    [
        {},
        pytest.param({"method": "mlp"}, marks=pytest.mark.slow),
        pytest.param({"method": "stacked", "layers": 16}, marks=pytest.mark.slow),
    ],
)
def test_the_other_classifiers_take_any_views_too(study, given):
    # Each table has the label, which none may offer as a feature.
    views = {name: x.join(SHEET.kind.rename("label")) for name, x in PARTIAL.items()}
    run = study("classify", views=views, **({"method": "linear"} | given))
    assert 0.8 < run.results[0]["test_accuracy"] < 1 and len(table(run, "scores")) == ROWS
    assert np.mean(run.model.predict({"pro": VIEWS["pro"]}) == SHEET.kind) > 0.8
    assert table(run, "columns").column[:3].str[3:].astype(int).max() < 4


@pytest.mark.parametrize(
    ("study_name", "given", "message"),
    [
        ("correlate", {"method": "kcca"}, "takes two views"),
        ("correlate", {"method": "cca", "keep": 3}, "needs method=sparse"),
        ("correlate", {"confounds": ["site"]}, "no column 'site'"),
        ("correlate", {"transform": "sqrt"}, "log or clr"),
        ("correlate", {"transform": "dna=log"}, "not 'dna'"),
        (
            "correlate",
            {"sheet": SHEET.assign(n=[f"x{n // 1.2}" for n in range(ROWS)]), "confounds": "n"},
            "degrees of freedom",
        ),
        ("map", {}, "takes two views"),
        ("learn", {"confounds": "age"}, "takes no confounds"),
    ],
)
def test_what_cannot_work_is_refused(study, study_name, given, message):
    with pytest.raises(UsageError, match=message):
        study(study_name, views=VIEWS, **{"sheet": SHEET} | given)
