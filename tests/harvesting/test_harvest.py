"""Harvested rows against a plain hook on the same model, one input at a time."""

import gzip
import shutil
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pytest
import torch
import transformers
from PIL import Image

import sae_jax
from sae_jax import UsageError
from sae_jax.data import Source, load_unlabelled
from sae_jax.harvesting import corpus, hooked_model, shards
from sae_jax.harvesting.request import HarvestRequest


def table_in(folder):
    files = sorted(folder.glob("*.arrow"))
    return pa.concat_tables(pa.ipc.open_file(file).read_all() for file in files)


@torch.no_grad()
def hooked(folder, hook, inputs):
    model, seen = transformers.AutoModel.from_pretrained(folder).eval(), []
    name, _, side = hook.partition(":")
    model.get_submodule(name).register_forward_hook(
        lambda _, given, output: seen.append(given if side else output)
    )
    for keywords in inputs:
        model(**keywords)
    return [(value[0] if isinstance(value, tuple) else value)[0].numpy() for value in seen]


@pytest.mark.parametrize(
    ("model", "hooks", "end"),
    [("causal", ["h.1", "h.0.mlp.c_proj:input"], None), ("bert", ["encoder.layer.1"], -1)],
)
def test_tokens_have_the_activations_of_a_plain_hook(models, reviews, tmp_path, model, hooks, end):
    texts = [*reviews.review[:30], "w1 unknown w2", ""]
    table = table_in(sae_jax.harvest(models[model], texts, tmp_path, hook=hooks, dtype="float32"))
    tokenise = transformers.AutoTokenizer.from_pretrained(models[model])
    ids = [[2] * (model == "causal") + tokenise(text)["input_ids"] for text in texts[:-1]]
    assert table["input_ids"].to_pylist() == ids
    for hook in hooks:
        plain = hooked(models[model], hook, [{"input_ids": torch.tensor([own])} for own in ids])
        expected = [rows[1:end] for rows in plain[:-1]] + [plain[-1][[1, 3]]]
        for found, rows in zip(table[hook].to_pylist(), expected, strict=True):
            np.testing.assert_allclose(found, rows, atol=1e-4)


@pytest.mark.parametrize(("model", "hook"), [("vit", None), ("resnet", "encoder.stages.0")])
def test_patches_have_the_activations_of_a_plain_hook(models, photos, tmp_path, model, hook):
    table = table_in(sae_jax.harvest(models[model], photos, tmp_path, hook=hook or ()))
    prepare = transformers.AutoImageProcessor.from_pretrained(models[model])
    hook, files = table.column_names[-1], table["id"].to_pylist()
    inputs = [prepare(Image.open(photos / name), return_tensors="pt") for name in files]
    for found, plain in zip(
        table[hook].to_pylist(), hooked(models[model], hook, inputs), strict=True
    ):
        expected = plain[1:] if model == "vit" else plain.reshape(len(plain), -1).T
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-4)
    assert table["label"].to_pylist() == [name.split("/")[0] for name in files]


def test_a_pooled_row_is_the_mean_and_keeps_the_other_columns(models, reviews, tmp_path):
    reviews[:40].to_csv(tmp_path / "reviews.csv", sep=";", index=False)
    folder = sae_jax.harvest(
        models["bert"], tmp_path / "reviews.csv", tmp_path / "out", pool="mean"
    )
    table, tokenise = table_in(folder), transformers.AutoTokenizer.from_pretrained(models["bert"])
    inputs = [tokenise(text, return_tensors="pt") for text in reviews.review[:40]]
    expected = [rows.mean(0) for rows in hooked(models["bert"], "encoder.layer.2", inputs)]
    np.testing.assert_allclose(table["encoder.layer.2"].to_pylist(), expected, atol=1e-4)
    assert table["kind"].to_pylist() == [*reviews.kind[:40]]
    assert table["id"].to_pylist() == [*range(1, 41)]


def test_a_long_file_is_cut_into_sequences_up_to_the_limit(models, reviews, tmp_path):
    text = "\r\n".join(reviews.review)
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress(text.encode("utf-8-sig")))
    asked = {"context": 11, "tokens": 1005}
    table = table_in(
        sae_jax.harvest(models["causal"], tmp_path / "a.txt.gz", tmp_path / "o", **asked)
    )
    assert {len(ids) for ids in table["input_ids"].to_pylist()} == {11}
    assert "".join(table["text"].to_pylist()).split() == text.split()[:1000]


def test_no_split_divides_a_document_and_given_splits_stay(models, reviews, tmp_path):
    for name, rows in (("train", reviews[:300]), ("test", reviews[300:])):
        (tmp_path / "in").mkdir(exist_ok=True)
        rows.to_json(tmp_path / f"in/{name}.jsonl", orient="records", lines=True)
    folder = sae_jax.harvest(models["causal"], tmp_path / "in", tmp_path / "out", context=6)
    data, ids = load_unlabelled(Source(folder), validation=True), np.array(table_in(folder)["id"])
    train, validation, test = (
        {*ids[data.harvested.records_of(split.places)]}
        for split in (data.train, data.validation, data.test)
    )
    assert test == {*range(1, 101)}
    assert train | validation == {*range(101, 401)} and not train & validation


def test_a_harvest_resumes_and_refuses_another(models, reviews, tmp_path, monkeypatch):
    texts, folder = [*reviews.review] * 8, tmp_path / "out"
    whole = table_in(sae_jax.harvest(models["causal"], texts, folder))
    first, second = sorted(folder.glob("*.arrow"))
    written = first.stat().st_mtime_ns
    second.unlink()
    assert table_in(sae_jax.harvest(models["causal"], texts, folder)).equals(whole)
    assert first.stat().st_mtime_ns == written

    monkeypatch.setattr("sae_jax.harvesting.process.stream", None)  # A whole one needs no model.
    sae_jax.harvest(models["causal"], texts, folder)
    with pytest.raises(UsageError, match="another hook"):
        sae_jax.harvest(models["causal"], texts, folder, hook="h.0")
    with pytest.raises(UsageError, match="other data"):
        sae_jax.harvest(models["causal"], [*texts[:-1], "w1"], folder)
    with pytest.raises(UsageError, match="holds other files"):
        sae_jax.harvest(models["causal"], texts, tmp_path)


def _written(model, texts, folder, **asked):
    """In this process, where it can be watched."""
    request = HarvestRequest(
        str(model), "texts", **dict.fromkeys(("tokens", "context", "pool", "dtype")) | asked
    )
    return shards.write(request, corpus.read(Source(texts), by_line=False), folder)


def test_the_size_is_told_beforehand_and_later_layers_never_run(
    models, reviews, tmp_path, monkeypatch
):
    plan = next(steps := _written(models["causal"], [*reviews.review], tmp_path, hook=("h.0",)))
    assert not [*tmp_path.iterdir()]
    later = hooked_model.load(str(models["causal"]), None, of_images=False).module("h.1")
    with later.register_forward_pre_hook(lambda *_: pytest.fail("It ran past the hook.")):
        assert sum(steps) == plan.rows == sum(len(text.split()) for text in reviews.review)
    assert sum(f.stat().st_size for f in tmp_path.iterdir()) == pytest.approx(plan.size, rel=0.1)

    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UsageError, match="tokens below"):
        next(_written(models["causal"], [*reviews.review], tmp_path / "other", hook=("h.0",)))


def test_a_log_gets_the_size_and_the_progress(models, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sae_jax.engine.progress._LOG_SECONDS", -1)
    sae_jax.harvest(models["causal"], ["w1 w2 w3"], tmp_path)
    first, last = capsys.readouterr().err.splitlines()
    assert first.startswith("Taking 3 rows at h.1") and last.startswith("100% take activations")


def test_values_past_the_range_of_float16_are_kept(models, tmp_path):
    shutil.copytree(models["causal"], folder := tmp_path / "model")
    model = transformers.GPT2LMHeadModel.from_pretrained(folder)
    model.transformer.h[0].mlp.c_proj.bias.data[0] = 1e6
    model.save_pretrained(folder)
    rows = table_in(sae_jax.harvest(folder, ["w1 w2"], tmp_path / "out", hook="h.0"))["h.0"]
    assert rows[0][0][0].as_py() == pytest.approx(1e6, rel=1e-3)


@pytest.mark.parametrize(
    ("model", "given", "message"),
    [
        ("causal", {"hook": "h.7"}, "no module 'h.7'. Its layers are h.0 to h.2"),
        ("causal", {"hook": "h"}, "never runs"),
        ("causal", {"context": 33}, "from 2 to 32 tokens"),
        ("causal", {"tokens": 1}, "nothing to take"),
        ("causal", {"pool": "max"}, "mean or first"),
        ("causal", {"columns": ["body"]}, "must name one of"),
        ("vit", {}, "not a model of text"),
    ],
)
def test_what_cannot_be_harvested_is_named(models, reviews, tmp_path, model, given, message):
    with pytest.raises(UsageError, match=message):
        sae_jax.harvest(models[model], reviews, tmp_path / "out", **given)
    assert not (tmp_path / "out").exists()


def test_a_file_in_another_encoding_is_named(models, execute, tmp_path, capsys):
    (tmp_path / "a.txt").write_text("w1 é w2", encoding="utf-16")
    command = f"harvest --model={models['causal']} --data={tmp_path}/a.txt --out={tmp_path}/out"
    assert execute(command) == 2
    assert "--encoding=utf-16" in capsys.readouterr().err
    assert execute(f"{command} --encoding=utf-16") == 0
    assert table_in(tmp_path / "out")["text"].to_pylist() == ["w1 é w2"]
