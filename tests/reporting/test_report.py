import csv
import re

import numpy as np

import sae_jax
from sae_jax.reporting.findings import findings
from sae_jax.reporting.metrics import Accuracy, SquaredError
from sae_jax.reporting.tables import closing_table, trial_rows, write_results
from sae_jax.storage.runs import RunFolder


def stored_run(path, scores, metric, name="default"):
    """A run over l2 and seeds; each validation score comes with a test score that misleads."""
    folder = RunFolder(path)
    points = [
        ({"l2": l2, "seed": seed}, v)
        for l2, values in scores.items()
        for seed, v in enumerate(values)
    ]
    trials = [{"name": name, "settings": settings, "baselines": {}} for settings, _ in points]
    folder.write_config({"scanned": ["l2", "seed"], "task": [], "test_folds": 1, "trials": trials})
    for number, (settings, score) in enumerate(points):
        columns = {
            f"val_{metric.name}": score,
            f"test_{metric.name}": score and 1 - score,
            "seconds": 1,
        }
        status = "ok" if score else "diverged"
        result = {"trial": number, "name": name, "status": status, "columns": columns}
        folder.save_trial({}, {}, result | {"findings": [], "settings": settings}, {})
    return write_results(folder, metric)


def test_selection_takes_the_first_seed_of_the_best_validation_mean(tmp_path):
    scores = {1: [0.9, 0.1], 2: [0.6, 0.8], 3: [None, 0.95], 4: [0.2, 0.3]}
    results = stored_run(tmp_path / "high", scores, Accuracy())
    assert [row["selected"] for row in trial_rows(results)] == [0, 0, 1, 0, 0, 0, 0, 0]
    assert "70.00% +- 14.14%" in closing_table(results)
    assert not any("edge" in finding for finding in findings(results, []))
    results = stored_run(tmp_path / "low", scores, SquaredError())
    assert results.best.first["trial"] == 6
    assert "The best l2, 4, is at the edge of its scan. Extend it." in findings(results, [])


def test_text_in_the_table_is_never_a_formula(tmp_path):
    stored_run(tmp_path, {-1: [0.5]}, Accuracy(), name="=SUM(A1)")
    (row,) = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    assert (row["name"], row["l2"]) == ("'=SUM(A1)", "-1")


def test_the_cards_show_means_over_the_same_seeds(study):
    small = {"method": "mlp", "layers": 6, "epochs": 3, "labelled": 100}
    run = study("classify", **small, scan={"seed": [0, 1, 2]}, baseline=True, report=True)
    cards = re.findall(r"<b>(.*?)</b>", (run.folder / "report.html").read_text(encoding="utf-8"))
    means = [
        np.mean([row[name] for row in run.results])
        for name in ("test_accuracy", "baseline_test_accuracy")
    ]
    assert cards == [f"{mean:.2%}" for mean in means]
    assert len({row["test_accuracy"] for row in run.results}) > 1
    assert "worse than the baseline (logistic regression) by more than noise" in run.findings[0]
    assert re.search(r"the gain is -\d+\.\d\d points, with a 95% interval of", run.findings[0])
    assert sae_jax.load(run.folder / "models/baseline").settings.method == "linear"


def test_the_page_is_self_contained_and_names_stay_text(run, execute, digits, save):
    names = np.array(["<script>alert(1)</script>", r"$\frac{$", "{{ 7 * 7 }}", "\u732b"])
    data = save("<i>", x=digits[0], y=names[digits[1] % 4])
    finished = run(f"classify --method=mlp --layers=8 --epochs=1 --data={data}")
    assert execute(f"report {finished.path}") == 0
    page = (finished.path / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "<i>" not in page
    assert "&lt;script&gt;" in page
    assert "{{ 7 * 7 }}" in page
    links = re.findall(r'(?:src|href)="(.{5})', page)
    assert len(links) > 3
    assert set(links) == {"data:"}
