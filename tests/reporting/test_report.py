import csv
import re

import numpy as np

from sae_jax.reporting import table
from sae_jax.reporting.findings import findings
from sae_jax.storage.runs import RunFolder


def stored_run(path, scores, metric="accuracy", name="default"):
    """A run over l2 and seeds; each validation score comes with a test score that misleads."""
    folder = RunFolder(path)
    points = [(l2, seed, v) for l2, values in scores.items() for seed, v in enumerate(values)]
    trials = [{"name": name, "settings": {"l2": l2, "seed": seed}} for l2, seed, _ in points]
    folder.register({"scanned": ["l2", "seed"], "metric": metric}, trials)
    for number, (_, _, score) in enumerate(points):
        columns = {f"val_{metric}": score, f"test_{metric}": score and 1 - score, "seconds": 1}
        status = "ok" if score else "diverged"
        result = {
            "trial": number,
            "name": name,
            "status": status,
            "columns": columns,
            "findings": [],
        }
        folder.save_trial(number, {}, {}, result, {})
    return table.write_results(folder)


def test_selection_takes_the_first_seed_of_the_best_validation_mean(tmp_path):
    scores = {1: [0.9, 0.1], 2: [0.6, 0.8], 3: [None, 0.95], 4: [0.2, 0.3]}
    results = stored_run(tmp_path / "high", scores)
    assert [row["selected"] for row in results.rows] == [0, 0, 1, 0, 0, 0, 0, 0]
    assert "70.00% +- 14.14%" in table.closing_table(results)
    assert not any("edge" in finding for finding in findings(results))
    results = stored_run(tmp_path / "low", scores, "mse")
    assert results.selected["trial"] == 6
    assert "The best l2, 4, is at the edge of its scan. Extend it." in findings(results)


def test_text_in_the_table_is_never_a_formula(tmp_path):
    stored_run(tmp_path, {-1: [0.5]}, name="=SUM(A1)")
    (row,) = csv.DictReader((tmp_path / "results.csv").read_text().splitlines())
    assert (row["name"], row["l2"]) == ("'=SUM(A1)", "-1")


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
