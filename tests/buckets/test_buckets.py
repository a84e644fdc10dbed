"""Runs and data at gs:// and s3:// addresses."""

import io
import json
import shutil
import threading
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from werkzeug import Request, Response
from werkzeug.serving import make_server

import sae_jax
from sae_jax.buckets import copies
from sae_jax.buckets.copies import BucketCopy, local_input
from sae_jax.cli import main
from sae_jax.data import Source, load_labelled
from sae_jax.engine.progress import Interrupted
from sae_jax.storage import registration
from sae_jax.storage.runs import RunFolder
from sae_jax.studies import study_named

both = pytest.mark.parametrize("bucket", ["s3", "gs"], indirect=True)
QUIET = {"baseline": False, "report": False}


def ridge(out, values, **keywords):
    return sae_jax.run("map", method="ridge", scan={"ridge": values}, out=out, **QUIET | keywords)


def scores(run):
    return [(row["trial"], row["ridge"], row["test_mse"], row["selected"]) for row in run.results]


@both
def test_a_run_in_a_bucket_is_extended_opened_and_applied(bucket, tmp_path, digits):
    out, local = f"{bucket.address}/run é#1", ridge(tmp_path / "local", [100, 0.1])
    ridge(out, [100])
    first = bucket.read("run é#1/models/0/result.json")
    run = ridge(out, [100, 0.1])
    assert bucket.read("run é#1/models/0/result.json") == first
    assert scores(run) == scores(sae_jax.open_run(out)) == scores(local)
    files = {p.relative_to(local.folder).as_posix() for p in local.folder.rglob("*.*")} - {".locks"}
    assert bucket.names() == {f"run é#1/{name}" for name in files}
    x = digits[0][:5]
    for model in (run.model, sae_jax.load(out), sae_jax.load(run.folder / "models/1")):
        np.testing.assert_array_equal(model.predict(x), local.model.predict(x))
    np.save(tmp_path / "x.npy", x)
    bucket.store.put("x.npy", tmp_path / "x.npy")
    assert main.execute(["apply", out, f"{bucket.address}/x.npy", str(tmp_path / "y.npz")]) == 0
    np.testing.assert_array_equal(np.load(tmp_path / "y.npz")["predictions"], model.predict(x))


def test_a_stopped_run_goes_on_from_its_checkpoint_in_the_bucket(bucket, tmp_path, monkeypatch):
    settings = {"method": "mlp", "layers": (16,), "epochs": 3, "checkpoint_seconds": 0, **QUIET}
    out, stop, upload = f"{bucket.address}/run", threading.Event(), BucketCopy.upload

    def stop_once_saved(copy, names, **options):
        upload(copy, names := list(names), **options)
        if "checkpoint" in names[0]:
            stop.set()

    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        patch.setattr(BucketCopy, "upload", stop_once_saved)
        sae_jax.run("classify", out=out, stop=stop, **settings)
    resumed = sae_jax.run("classify", out=out, tensorboard=True, **settings).model
    assert any("checkpoint" in name for name in bucket.downloads)
    assert not any("checkpoint" in name for name in bucket.names())
    assert any(name.startswith("run/tensorboard/0/events") for name in bucket.names())
    whole = sae_jax.run("classify", out=tmp_path / "whole", **settings).model
    np.testing.assert_equal(resumed.weights, whole.weights)


def test_a_trial_whose_upload_broke_off_is_trained_again(bucket, monkeypatch):
    out, upload = f"{bucket.address}/run", BucketCopy.upload

    def break_off(copy, names, **options):
        upload(copy, (names := list(names))[:2], **options)
        if names[2:]:
            raise OSError("connection reset")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="reset"):
        patch.setattr(BucketCopy, "upload", break_off)
        ridge(out, [1])
    assert sae_jax.open_run(out).results == []
    assert ridge(out, [1]).model.settings.ridge == 1


@both
@pytest.mark.parametrize("before", [[], [5]])
def test_jobs_that_register_at_once_keep_their_trials_apart(bucket, monkeypatch, before):
    out, identity = f"{bucket.address}/run", registration._identity
    if before:
        ridge(out, before)

    def overtaken(trial):
        monkeypatch.setattr(registration, "_identity", identity)
        ridge(out, [2])
        return identity(trial)

    monkeypatch.setattr(registration, "_identity", overtaken)
    rows = ridge(out, [1]).results
    assert [row["ridge"] for row in rows] == [*before, 2, 1]
    assert RunFolder(out).result(len(rows) - 1)["settings"]["ridge"] == 1


def test_a_job_under_way_outlasts_an_outage(bucket, monkeypatch):
    quick = {"init_backoff": timedelta(milliseconds=1), "max_backoff": timedelta(milliseconds=2)}
    monkeypatch.setitem(copies._PATIENCE, "backoff", quick)
    with (folder := RunFolder(bucket.address)).claim(0, 1):
        bucket.outage += ["503 Slow Down"] * 30
        folder.stages.write("filters", 7)
    assert RunFolder(bucket.address).stages.read("filters", int) == 7


def test_the_last_task_of_an_array_completes_the_tables_and_the_page(bucket):
    for index in (1, 0):
        assert "run/report.html" not in bucket.names()
        ridge(f"{bucket.address}/run", [100, 0.1], task_index=index, task_count=2, report=True)
    assert len(bucket.read("run/results.csv").splitlines()) == 3
    assert json.loads(bucket.read("run/models/best/result.json"))["trial"] == 1
    assert b"<html" in bucket.read("run/report.html")


def png(shade):
    Image.new("L", (4, 4), shade).save(file := io.BytesIO(), "png")
    return file.getvalue()


@both
def test_data_is_downloaded_once_and_follows_the_bucket(bucket):
    def load():
        return load_labelled(Source(f"{bucket.address}/photos/"), validation=False)

    bucket.store.put("photos-old/d/0.png", png(0))
    bucket.store.put("photos/a", b"")  # As a console marks a folder.
    for number in range(18):
        bucket.store.put(f"photos/{'abc'[number % 3]}/{number}.png", png(number))
    first = load()
    assert (first.classes, first.description["source"][:5]) == (("a", "b", "c"), bucket.address[:5])
    bucket.downloads.clear()
    bucket.store.put("photos/a/0.png", png(200))
    for number in range(2, 18, 3):
        bucket.store.delete(f"photos/c/{number}.png")
    second = load()
    assert (second.classes, bucket.downloads) == (("a", "b"), ["0.png"])
    assert max(second.train.x.max(), second.test.x.max()) == 200


def test_shards_in_a_bucket_are_the_same_data_as_on_disk(bucket, tmp_path, rng):
    (folder := tmp_path / "shards").mkdir()
    for name in "abc":
        np.save(folder / name, rng.normal(size=(200, 6)).astype(np.float32))
    bucket.upload(folder, "shards")
    here, there = (
        study_named("learn").load(Source(place), None).description
        for place in (folder, f"{bucket.address}/shards")
    )
    assert there == here | {"source": f"{bucket.address}/shards"}
    (folder / "d.npy").touch()
    bucket.upload(folder, "shards")
    with pytest.raises(sae_jax.UsageError, match=r"d\.npy"):
        study_named("learn").load(Source(f"{bucket.address}/shards"), None)


def test_mistakes_are_named(bucket, execute, capsys, monkeypatch):
    bucket.store.put("thesis/draft.tex", b"mine")
    for command, status, message in [
        ("map --method=mean --out=BUCKET/thesis", 2, "BUCKET/thesis holds other files"),
        ("map --method=mean --out=BUCKET/thesis/draft.tex", 2, "is a file"),
        ("map --method=mean --out=BUCKET-typo/run", 1, "BUCKET-typo/run: The specified bucket"),
        ("map --data=BUCKET/none.csv", 2, "no file or folder at BUCKET/none.csv"),
        ("apply BUCKET/thesis digits out.npz", 2, "BUCKET/thesis holds no model"),
        ("report BUCKET/none", 2, "BUCKET/none holds no run"),
    ]:
        assert execute(command.replace("BUCKET", bucket.address)) == status
        assert message.replace("BUCKET", bucket.address) in capsys.readouterr().err
    assert bucket.names() == {"thesis/draft.tex"}
    bucket.store.put("large.npy", bytes(100))
    usage = shutil.disk_usage(".")._replace(free=99)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(sae_jax.UsageError, match="XDG_CACHE_HOME"):
        local_input(Path(f"{bucket.address}/large.npy"))


@pytest.mark.parametrize("flag", ["out", "data", "data2"])
@pytest.mark.parametrize(
    "address", ["s3://me:se/cret@bucket/a", "gs://bucket/a?token=cret", "ftp://me:secret@host/a"]
)
def test_a_secret_in_an_address_is_refused_unseen(
    bucket, execute, capsys, tmp_path, monkeypatch, flag, address
):
    monkeypatch.chdir(tmp_path)
    assert execute(f"map --method=mean --{flag}={address}") == 2
    assert "cret" not in "".join(capsys.readouterr())
    assert list(tmp_path.iterdir()) == []


def test_a_workload_identity_is_exchanged_for_the_token_of_each_request(
    bucket, tmp_path, monkeypatch
):
    shown = []

    @Request.application
    def google(request):
        if request.path == "/token":
            token = {"access_token": f"for-{request.form['subject_token']}", "expires_in": 3600}
            return Response(json.dumps(token))
        shown.append(request.headers["Authorization"])
        return Response("<ListBucketResult></ListBucketResult>")

    server = make_server("127.0.0.1", 0, google)
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    (tmp_path / "proof").write_text("this-job")
    identity = {
        "type": "external_account",
        "audience": "a-pool",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"http://127.0.0.1:{server.port}/token",
        "credential_source": {"file": str(tmp_path / "proof")},
    }
    (tmp_path / "identity.json").write_text(json.dumps(identity))
    monkeypatch.delenv("GOOGLE_SERVICE_ACCOUNT_KEY")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "identity.json"))
    monkeypatch.setenv("GOOGLE_BASE_URL", f"http://127.0.0.1:{server.port}")
    assert BucketCopy(copies.locate("gs://bucket/data"), tmp_path).list_folder("", deep=False) == {}
    server.shutdown()
    assert shown == ["Bearer for-this-job"]
