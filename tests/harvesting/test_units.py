"""From a model's folder to judged trials, probes, an export and the browser."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import torch
import transformers
from playwright.sync_api import expect, sync_playwright

import sae_jax
from sae_jax import UsageError

SMALL = {"hidden": 64, "iterations": 150, "batch_size": 128, "baseline": False}


@pytest.fixture(scope="module")
def scan(models, reviews, tmp_path_factory):
    given = {"model": models["causal"], "hook": "h.0", "label": "kind", "judged_tokens": 10**6}
    out = tmp_path_factory.mktemp("causal") / "run"
    return sae_jax.run("learn", reviews, scan={"active": [2, 6]}, out=out, **given, **SMALL)


def held_out_ids(run, model, reviews):
    """The token ids of each test text."""
    tested = np.load(run.folder / "models/0/predictions.npz")["ids"]
    texts = [reviews.review[n - 1] for n in {int(name.split("[")[0]) for name in tested}]
    ids = transformers.AutoTokenizer.from_pretrained(model)(texts)["input_ids"]
    return [torch.tensor([[2, *own]]) for own in ids]


def log_probabilities(network, inputs):
    return torch.cat([network(ids).logits[0, 1:-1] for ids in inputs]).log_softmax(1)


@torch.no_grad()
def test_each_trial_is_judged_as_a_plain_splice_would(scan, models, reviews):
    network = transformers.AutoModelForCausalLM.from_pretrained(models["causal"]).eval()
    inputs = held_out_ids(scan, models["causal"], reviews)
    intact, targets = log_probabilities(network, inputs), torch.cat([ids[0, 2:] for ids in inputs])
    for row in scan.results:
        model = sae_jax.load(scan.folder, trial=row["trial"])

        def splice(_, __, output, model=model):
            return torch.cat([output[:, :1], torch.tensor(model.predict(output[:, 1:].numpy()))], 1)

        with network.transformer.h[0].register_forward_hook(splice):
            spliced = log_probabilities(network, inputs)
        losses = [torch.nn.functional.nll_loss(own, targets).item() for own in (intact, spliced)]
        kl = torch.nn.functional.kl_div(spliced, intact, reduction="batchmean", log_target=True)
        assert row["test_ce_increase"] == pytest.approx(losses[1] - losses[0], abs=1e-4)
        assert row["test_kl"] == pytest.approx(kl.item(), rel=1e-3)
        assert row["test_ce"] == pytest.approx(losses[1], abs=1e-4)
        assert 0 < row["test_kl_low"] < row["test_kl"] < row["test_kl_high"]
    assert "test_kl" in str(scan) and "trades sparsity against accuracy" in str(scan)
    assert (scan.folder / "figures/frontier_kl.png").exists()


def test_a_new_text_gives_its_units_and_the_label_finds_its_own(scan, execute, capsys):
    best = pd.read_csv(scan.folder / "label_units.csv").query("`class` == 'b'").iloc[0]
    found = scan.model.units("w5 w0 w7")
    assert [token for token, _ in found] == ["w5", " w0", " w7"]
    assert [best.unit in units for _, units in found] == [False, True, False]
    assert best.test_correlation > 0.5
    assert execute(f"units {scan.folder} w0 --trial=1") == 0
    out, said = capsys.readouterr()
    assert "Trial 1 (active=6" in said
    assert f" {next(iter(sae_jax.load(scan.folder / 'models/1').units('w0')[0][1]))}: " in out


def test_an_export_names_its_hook_and_keeps_it_through_a_round_trip(
    scan, models, execute, tmp_path
):
    assert execute(f"export {scan.folder} {tmp_path}/first --trial=1") == 0
    assert execute(f"export {tmp_path}/first {tmp_path}/second") == 0
    assert execute(f"export {scan.folder} {tmp_path}/none --trial=2") == 2
    first, second = (
        json.loads((tmp_path / n / "cfg.json").read_text()) for n in ("first", "second")
    )
    assert first == second and first["k"] == 6
    expected = {"hook_name": "transformer.h.0", "model_class_name": "AutoModelForCausalLM"}
    expected |= {"model_name": str(models["causal"]), "prepend_bos": True, "context_size": 32}
    assert expected.items() <= first["metadata"].items()
    own, back = sae_jax.load(scan.folder, trial=1), sae_jax.load(tmp_path / "second")
    np.testing.assert_allclose(np.linalg.norm(back.dictionary, axis=1), 1, rtol=1e-5)
    assert back.units("w3")[0][1] == pytest.approx(own.units("w3")[0][1], rel=1e-4)


def test_an_input_is_exported_as_the_output_that_it_is(models, reviews, study):
    run = study(
        "learn", reviews, model=models["causal"], hook="h.1.mlp:input", learner="pca", active=16
    )
    assert run.model.origin["hook_name"] == "transformer.h.1.ln_2"
    assert run.results[0]["test_kl"] < 1e-6  # All 16 components change nothing.


@pytest.mark.parametrize(
    ("model", "columns"),
    [
        ("bert", {"test_kl", "test_ce_increase"}),
        ("vit", {"test_output_fvu"}),
        ("resnet", {"test_kl"}),
    ],
)
def test_other_models_are_judged_by_their_own_outputs(
    models, reviews, photos, study, model, columns
):
    data, hook = reviews if model == "bert" else photos, "encoder.stages.1" * (model == "resnet")
    scan = {"active": [1, 16]}
    poor, exact = study(
        "learn", data, model=models[model], hook=hook or (), learner="pca", scan=scan
    ).results
    assert columns == {"test_kl", "test_ce_increase", "test_output_fvu"} & poor.keys()
    for column in columns:
        assert abs(exact[column]) < 1e-5 and abs(poor[column]) > 100 * abs(exact[column])


def test_shards_whose_model_is_gone_still_train(models, reviews, study, tmp_path):
    shutil.copytree(models["causal"], tmp_path / "model")
    shards = sae_jax.harvest(tmp_path / "model", reviews, tmp_path / "shards")
    shutil.rmtree(tmp_path / "model")
    with pytest.warns(UserWarning, match="not judged in the model"):
        (row,) = study("learn", shards, learner="pca").results
    assert row["status"] == "ok" and "test_kl" not in row
    with pytest.raises(UsageError, match="Give model"):
        study("learn", shards, tokens=100, out="other")


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        pytest.skip("It needs Chromium.")
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    page, faults = browser.new_page(), []
    page.on("pageerror", faults.append)
    page.on("console", lambda message: faults.append(message.text))
    yield lambda path, place="": (page.goto(path.as_uri() + place), page)[1]
    page.close()
    assert not faults


def test_the_browser_shows_what_a_unit_does_in_all_the_data(scan, reviews, models, visit):
    page, model = visit(scan.folder / "units.html"), scan.model
    page.fill("#search", "</SCRIPT>")
    page.press("#search", "Enter")
    expect(page.locator("#list a").first).to_have_attribute("aria-current", "")
    expect(page.locator("#strongest")).to_contain_text("</script>")
    unit = int(page.inner_text("main h2").split()[1])

    shards = sae_jax.data.read_inputs(f"{scan.folder}-shards")
    codes = model.features(np.asarray(shards.x))[:, unit]
    shown = [float(text) for text in page.locator(".example small").all_inner_texts()]
    assert shown[0] == pytest.approx(codes.max(), rel=5e-3) and min(shown) < shown[11]
    bars = page.locator(".bars div").evaluate_all("bars => bars.map(bar => parseInt(bar.title))")
    assert bars == np.histogram(codes[codes > 0], 32, (0, codes.max()))[0].tolist()

    # The shades of the first example are the codes of its own text.
    words = [word for text in reviews.review for word in text.split()]
    spans = page.locator("#strongest .example").first.locator("bdi")
    seen = spans.evaluate_all("spans => spans.map(s => [s.textContent, +s.title, s.className])")
    start = codes.argmax() - [name for *_, name in seen].index("centre")
    assert [text.strip() for text, *_ in seen] == words[start : start + len(seen)]
    np.testing.assert_allclose(
        [size for _, size, _ in seen], codes[start : start + len(seen)], atol=0.02 * codes.max()
    )

    network = transformers.AutoModelForCausalLM.from_pretrained(models["causal"])
    direction = model.dictionary[unit]
    scores = network.lm_head.weight.detach() @ torch.tensor(direction - direction.mean())
    tokeniser = transformers.AutoTokenizer.from_pretrained(models["causal"])
    expect(page.locator("#promotes bdi").first).to_have_text(tokeniser.decode(scores.argmax()))
    page.locator("#nearest a").first.click()
    expect(page.locator("main h2")).to_have_text(
        f"Unit {np.argsort(model.dictionary @ direction)[-2]}"
    )
    page.fill("#search", "63")
    expect(page.locator("#list b").first).to_have_text("63")


@pytest.mark.filterwarnings("ignore:The input varies")
def test_the_browser_marks_the_patch_and_counts_signed_codes_by_size(
    models, photos, study, execute, visit, tmp_path
):
    run = study("learn", photos, model=models["vit"], learner="pca", active=4)
    assert execute(f"browse {run.folder} --out={tmp_path}/page.html") == 0
    inputs = sae_jax.data.read_inputs(f"{run.folder}-shards")
    codes = run.model.features(np.asarray(inputs.x))
    unit = int(np.argmax(-codes.min(axis=0) / codes.max(axis=0)))
    row = np.abs(codes[:, unit]).argmax()
    figure = visit(tmp_path / "page.html", f"#{unit}").locator("figure").first
    value, name = figure.inner_text().split()
    assert float(value) == pytest.approx(codes[row, unit], rel=5e-3) and float(value) < 0
    assert name == inputs.ids[row].split("[")[0]
    picture, mark = (figure.locator(part).bounding_box() for part in ("img", ".frame div"))
    corner = [(mark[axis] - picture[axis]) / mark["width"] for axis in "yx"]
    assert corner == pytest.approx(divmod(row % 16, 4), abs=0.05)


@pytest.mark.slow
def test_the_browser_is_whole_at_32768_units(rng, execute, visit, tmp_path):
    directions = np.float32(rng.normal(size=(32_768, 8)))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    blank = np.zeros(32_768, "f4")
    arrays = {"W_enc": directions.T, "W_dec": directions, "b_enc": blank, "threshold": blank + 0.9}
    np.savez(tmp_path / "params.npz", b_dec=blank[:8], **arrays)
    x = directions[-2000:]
    pd.DataFrame({"v": [*x], "text": [f"row {n}" for n in range(2000)]}).to_parquet(
        tmp_path / "x.parquet"
    )
    assert (
        execute(f"browse {tmp_path}/params.npz --data={tmp_path}/x.parquet --out={tmp_path}/a.html")
        == 0
    )
    page = visit(tmp_path / "a.html", "#32767")
    expect(page.locator("#strongest .example p").first).to_have_text("row 1999")
    expect(page.locator("#list a")).to_have_count(100)


@torch.no_grad()
@pytest.mark.slow
def test_a_transcoder_is_judged_in_its_modules_place_and_exported(models, reviews, study, tmp_path):
    given = {"model": models["causal"], "target": "h.1.mlp", "judged_tokens": 10**6}
    run = study("learn", reviews, learner="batch_topk_ae", active=4, **given, **SMALL)
    network = transformers.AutoModelForCausalLM.from_pretrained(models["causal"]).eval()
    inputs, seen = held_out_ids(run, models["causal"], reviews), []

    def replace(_, given, output):
        seen.append(given[0][0, 1:].numpy())
        return torch.cat([output[:, :1], torch.tensor(run.model.predict(seen[-1]))[None]], 1)

    intact = log_probabilities(network, inputs)
    with network.transformer.h[1].mlp.register_forward_hook(replace):
        spliced = log_probabilities(network, inputs)
    kl = torch.nn.functional.kl_div(spliced, intact, reduction="batchmean", log_target=True)
    assert run.results[0]["test_kl"] == pytest.approx(kl.item(), rel=1e-3)

    run.model.export(tmp_path / "lens")
    metadata = json.loads((tmp_path / "lens/cfg.json").read_text())["metadata"]
    assert (metadata["hook_name"], metadata["hook_name_out"]) == (
        "transformer.h.1.ln_2",
        "transformer.h.1.mlp",
    )
    run.model.export(tmp_path / "tracer", to="circuit-tracer")
    w, x = safetensors.numpy.load_file(tmp_path / "tracer/layer_1.safetensors"), np.vstack(seen)
    z = x @ w["W_enc"].T + w["b_enc"]
    codes = z * (z > w["activation_function.threshold"])
    outputs = codes @ w["W_dec"] + w["b_dec"] + x @ w["W_skip"].T
    np.testing.assert_allclose(outputs, run.model.predict(x), atol=1e-3)

    # Its shards serve another run, without the model's name.
    again = study("learn", f"{run.folder}-shards", target="h.1.mlp", learner="ridge", out="again")
    assert again.model.origin == run.model.origin
    with pytest.raises(UsageError, match=r"but none in h\.2"):
        study("learn", f"{run.folder}-shards", hook="h.2", out="wrong")


@pytest.mark.slow
def test_a_crosscoder_compares_layers_or_models(models, reviews, study, execute, visit, tmp_path):
    run = study(
        "learn", reviews, model=models["causal"], hook="h.0,h.2", label="kind", active=4, **SMALL
    )
    assert {"test_fvu_h.0", "test_fvu_h.2", "test_probe_1"} <= run.results[0].keys()
    assert execute(f"apply {run.folder} {run.folder}-shards {tmp_path}/codes.parquet") == 0
    assert execute(f"browse {run.folder}") == 0

    twins = f"base={models['causal']},{models['causal']}"
    run = study("learn", reviews, model=twins, active=4, out="twins", report=True, **SMALL)
    assert (run.results[0]["units_only_in_base"], run.results[0]["units_only_in_causal"]) == (0, 0)
    assert [len(units) for _, units in run.model.units("w1 w2")] == [4, 4]
    page = visit(run.folder / "units.html")
    page.select_option("#owner", label="Only in base")
    expect(page.locator("#count")).to_have_text("0 of 64 units")
    page.select_option("#owner", label="Shared")
    expect(page.locator("#count")).to_have_text(f"{run.results[0]['shared_units']} of 64 units")
    page.locator("#list a").first.click()
    expect(page.locator("#sharing h3")).to_have_text("Shared")


def test_harvests_of_other_texts_do_not_line_up(models, reviews, study, tmp_path):
    # These have as many tokens in every record.
    texts = {"a": reviews.review, "b": reviews.review.str.replace("w1 ", "w2 ")}
    views = {n: sae_jax.harvest(models["causal"], [*own], tmp_path / n) for n, own in texts.items()}
    with pytest.raises(UsageError, match="do not line up"):
        study("learn", views=views)
