"""A sample sheet gives labels and groups, wherever the samples are and in whatever order."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from PIL import Image

from sae_jax.data import UNLABELLED, Source, load_labelled, load_paired, read_inputs
from sae_jax.errors import UsageError

_rng = np.random.default_rng(0)
GENES = pd.DataFrame(_rng.normal(size=(60, 9)).round(3), [f"s{n}" for n in range(60)])
GENES = GENES.add_prefix("gene")
SHEET = pd.DataFrame({"kind": np.where(GENES.gene0 > 0, "up", "down"), "age": 9 * GENES.gene1})
SHEET = SHEET.assign(batch=np.arange(60) % 6).sample(frac=1, random_state=0)


@pytest.fixture
def load(tmp_path):
    def load(genes=GENES, sheet=SHEET, loader=load_labelled, **options):
        genes.to_csv(tmp_path / "genes.csv")
        sheet.to_csv(tmp_path / "sheet.csv")
        source = Source(tmp_path / "genes.csv", sheet=tmp_path / "sheet.csv", **options)
        return loader(source, **{"validation": False} if loader is load_labelled else {})

    return load


def assert_labelled_by_id(data):
    assert data.schemas[0].names == list(GENES)
    assert_array_equal(data.test.x, GENES.loc[data.test.ids])
    assert_array_equal(np.array(data.classes)[data.test.y], SHEET.kind[data.test.ids])


@pytest.mark.parametrize("name", [None, "sample_id", "Proband"])
def test_labels_are_joined_by_id_and_no_column_of_the_sheet_is_a_feature(load, name):
    data = load(GENES.rename_axis(name), label="kind")
    assert_labelled_by_id(data)
    batches = data.test.samples.sheet["batch"][data.test.numbers].texts(0)
    assert_array_equal(batches.astype(int), SHEET.batch[data.test.ids])


def test_frames_and_an_id_that_is_not_the_first_column():
    genes = GENES.assign(barcode=GENES.index).reset_index(drop=True)
    sheet = SHEET.assign(patient_id=np.arange(60) * 3, name=SHEET.index).reset_index(drop=True)
    data = load_labelled(Source(genes, sheet=sheet, label="kind"), validation=False)
    assert_labelled_by_id(data)


def test_samples_in_columns_give_the_same_data(load, tmp_path):
    rows = load(label="kind")
    columns = load(GENES.T.assign(description="a gene"), label="kind")
    assert columns.description["fingerprint"] == rows.description["fingerprint"]
    x, ids, *_ = read_inputs(str(tmp_path / "genes.csv"), rows.schemas[0])
    assert_array_equal(x, GENES)
    assert_array_equal(ids, GENES.index)
    assert_array_equal(read_inputs(Source(GENES.T, transpose=True)).x, GENES)


def test_ids_match_in_any_letter_case(load):
    expected = load(label="kind").description["fingerprint"]
    for genes in (GENES.rename(str.upper), GENES.rename(str.upper).T):
        assert load(genes, label="kind").description["fingerprint"] == expected


def test_it_gives_a_group_or_a_target(load):
    data = load(label="kind", group="batch")
    assert not set(SHEET.batch[data.train.ids]) & set(SHEET.batch[data.test.ids])
    test = load(loader=load_paired, label="age").test
    np.testing.assert_allclose(test.y[:, 0], 9 * test.x[:, 1])


def test_rows_that_share_a_line_of_the_sheet_are_a_group(load):
    data = load(pd.concat([GENES, GENES + 1e-3]), label="kind")
    assert len(data.test) == 24
    assert not set(data.train.ids) & set(data.test.ids)


def test_a_sample_that_the_sheet_lacks_has_no_label(load):
    data = load(sheet=SHEET[:50], label="kind")
    assert set(data.train.ids[data.train.y == UNLABELLED]) == set(SHEET.index[50:])
    assert "10 examples are not in the sheet." in data.description["notes"]


@pytest.mark.parametrize(
    ("sheet", "options", "message"),
    [
        (SHEET.rename("p{}".format), {"label": "kind"}, r"ids such as ps\d+.* has s0, s1"),
        (pd.concat([SHEET, SHEET[:1]]), {"label": "kind"}, f"'{SHEET.index[0]}' twice"),
        (SHEET, {}, "Pass --label=COLUMN: kind, age, batch"),
        (SHEET, {"label": "sort"}, "no column 'sort'"),
        (SHEET, {"label": "kind", "columns": ["age"]}, "no column 'age'"),
    ],
)
def test_a_sheet_that_does_not_fit_is_explained(load, sheet, options, message):
    with pytest.raises(UsageError, match=message):
        load(sheet=sheet, **options)


def test_rows_without_ids_are_never_paired_in_order_unasked():
    sheet = SHEET.loc[GENES.index].rename_axis("name").reset_index()
    with pytest.raises(UsageError, match="the data has no ids"):
        load_labelled(Source(GENES.to_numpy(), sheet=sheet, label="kind"), validation=False)
    source = Source(GENES.to_numpy(), sheet=sheet, label="kind", ignore=["name"])
    test = load_labelled(source, validation=False).test
    assert_array_equal(test.y, test.x[:, 0] > 0)


@pytest.mark.parametrize("spelt", ["{}.png", "{}"])
def test_images_are_joined_by_their_file_names(tmp_path, spelt):
    for shade in range(20):
        Image.new("L", (4, 4), 40 + shade).save(tmp_path / f"img{shade}.png")
    sheet = pd.DataFrame({"file": [spelt.format(f"img{n}") for n in range(20)]})
    data = load_labelled(Source(tmp_path, sheet=sheet.assign(label=[0, 1] * 10)), validation=False)
    assert_array_equal(data.train.y, data.train.x[:, 0, 0, 0] % 2)
