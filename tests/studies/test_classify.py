import numpy as np
import pytest

import sae_jax

SMALL = "classify --layers=24:24 --epochs=15 --pretrain_epochs=3"


@pytest.mark.parametrize("method", ["stacked", "ladder"])
@pytest.mark.slow
def test_labels_beyond_the_limit_change_no_weight(run, digits, tmp_path, rng, method):
    (x, y), runs, flags = digits, [], "--labelled=100 --epochs=8 --learning_rate=0.02"
    for name in ("true", "scrambled"):
        # A publisher's files keep their order: the last fifth of the training file validates.
        (folder := tmp_path / name).mkdir()
        labels = y.copy()
        if name == "scrambled":
            labels[100:1200], labels[1500:] = (
                rng.integers(10, size=1100),
                rng.integers(10, size=297),
            )
        for split, rows in (("train", slice(1500)), ("t10k", slice(1500, None))):
            for kind, array in (("images-idx3", x[rows]), ("labels-idx1", labels[rows])):
                header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
                (folder / f"{split}-{kind}-ubyte").write_bytes(header + np.uint8(array).tobytes())
        runs.append(run(f"{SMALL} {flags} --method={method} --data={folder}", f"{name}-run"))
    runs[0].assert_same_weights(runs[1])
    assert runs[1].column("test_accuracy")[0] < 0.2 < 0.5 < runs[0].column("test_accuracy")[0]
    assert runs[0].column("training_labels") + runs[0].column("validation_labels") == [100, 300]


@pytest.mark.slow
def test_trials_that_share_a_layer_train_it_once(run):
    finished = run(
        f"{SMALL} --scan=corruption=0.1:0.2,0.1:0.3 --scan=learning_rate=0.001,0.01 --report"
    )
    assert len(list(finished.path.glob("stages/pretrain-*"))) == 3
    figures = {path.stem for path in (finished.path / "figures").iterdir()}
    assert figures >= {
        "weights_before_trial0",
        "weights_after_trial3",
        "reconstructions",
        "mistakes",
        "learning_curve",
        "scan_heat_map",
    }


def test_a_diverging_trial_is_marked_and_the_others_finish(run, capsys):
    flags = "--method=mlp --optimizer=sgd --chunk=2"
    finished = run(f"{SMALL} {flags} --scan=learning_rate=1e9,0.3")
    assert [(row["status"], row["selected"]) for row in finished.rows] == [
        ("diverged", "0"),
        ("ok", "1"),
    ]
    assert "1 of 2 trials diverged" in capsys.readouterr().out
    run(f"{SMALL} {flags} --scan=learning_rate=1e9,1e10", "hopeless", status=1)


@pytest.mark.slow
def test_each_regulariser_does_its_work(run, digits):
    flags = (
        "--layers=24 --activation=sigmoid --notied --loss=squared --epochs=1 --learning_rate=1e-9"
    )
    base = f"{SMALL} {flags} --pretrain_rate=0.02 --corruption=0"
    finished = run(f"{base} --scan=l1=0,0.02 --scan=l2=0,0.02 --scan=beta=0,20")
    kernels = [finished.weights(trial)["network/layers/0/kernel"] for trial in range(8)]
    plain, l2, l1 = kernels[0], kernels[2], kernels[4]
    assert np.linalg.norm(l2) < 0.7 * np.linalg.norm(plain)
    assert np.mean(np.abs(l1) < 0.01) > 5 * np.mean(np.abs(plain) < 0.01)
    dense, sparse = (sae_jax.load(finished.path / "models" / t).features(digits[0]) for t in "01")
    assert sparse.mean() == pytest.approx(0.05, abs=0.02)
    assert dense.mean() > 0.2


@pytest.mark.slow
def test_a_table_in_wild_units_with_text_labels(run, tmp_path, rng):
    y = np.repeat(["setosa", "=1+1", "<b>"], 100)
    x = rng.normal(size=(300, 3)) + 4 * np.repeat(np.eye(3), 100, axis=0)
    x = x * [1e-6, 1, 1] + [0, 1.7e9, 0]
    lines = [",".join([*map(repr, row.tolist()), label]) for row, label in zip(x, y, strict=True)]
    (tmp_path / "table.csv").write_text("\n".join(["a,b,c,kind", *lines]))
    finished = run(
        f"{SMALL} --epochs=40 --data={tmp_path}/table.csv --label=kind --labelled=60 --test_folds=1"
    )
    assert np.mean(sae_jax.load(finished.path).predict(x) == y) > 0.93
