"""What becomes of each column, in training and in a saved model's inputs."""

import json
import pickle

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from pyarrow import parquet

from sae_jax.data import (
    UNLABELLED,
    Source,
    from_arrays,
    load_labelled,
    read_inputs,
    schema_from_json,
)
from sae_jax.errors import UsageError

ROWS = np.arange(100)
SIZE = np.random.default_rng(0).normal(size=100).round(4)
LABEL = np.repeat(["sick", "well"], 50)
SURVEY = {
    "age": [None if i % 9 == 0 else 20 + i * 7 % 50 for i in range(100)],
    "sex": ["female", "male", "male", "female"] * 25,
    "ticket": [f"A/{i * 13}" if i % 5 == 0 else str(i * 977) for i in range(100)],
    "size": SIZE.tolist(),
    "label": LABEL.tolist(),
}


def load(data, **options):
    return load_labelled(Source(data, **options), validation=False)


@pytest.fixture
def feature_stats(csv):
    return csv(name="survey.csv", **SURVEY | {"age": [age or "NA" for age in SURVEY["age"]]})


def test_gaps_are_filled_from_training_rows_and_categories_are_features(feature_stats):
    data = load(feature_stats)
    assert data.schemas[0].names == ["age", "age missing", "sex=female", "sex=male", "size"]
    ages = np.array(SURVEY["age"], float)
    median, rows = np.nanmedian(ages[data.train.ids - 1]), data.test.ids - 1
    is_male, gaps = np.array(SURVEY["sex"]) == "male", np.isnan(ages)
    expected = np.column_stack([np.where(gaps, median, ages), gaps, ~is_male, is_male, SIZE])
    assert_array_equal(data.test.x, expected[rows])
    assert_array_equal(read_inputs(feature_stats, data.schemas[0]).x, expected)
    assert "Left out (free text or names): ticket" in data.description["columns"]


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("rownames", ROWS + 1),
        ("patient_id", ROWS * 37 + 1000),
        ("PassengerId", ROWS * 3),
        ("No", np.delete(np.arange(110), slice(5, None, 11))),
        ("code", [f"{i:03}x" for i in ROWS]),
        ("id", [f"{i:04}" for i in ROWS]),
    ],
)
def test_ids_and_counters_name_rows_and_are_no_features(csv, name, values):
    data = load(csv(**{name: values}, size=SIZE, label=LABEL))
    assert data.schemas[0].names == ["size"]
    size_of = dict(zip(map(str, values), SIZE, strict=True))
    assert data.test.x[:, 0].tolist() == [size_of[id_] for id_ in data.test.ids]


@pytest.mark.parametrize(
    ("name", "values", "features"),
    [
        ("index", SIZE * 2, ["index"]),
        ("sessions", ROWS % 7, ["sessions"]),
        ("store_id", ROWS % 2, ["store_id=0", "store_id=1"]),
        ("kids", ["0", "0", "1", "2+"] * 25, ["kids=0", "kids=1", "kids=2+"]),
        ("deck", ["3rd", "3rd", "3rd", "1st"] * 25, ["deck=1st", "deck=3rd"]),
        ("gene", ["AA", "Aa", "aa", "aa"] * 25, ["gene=AA", "gene=Aa", "gene=aa"]),
        ("sex", ["Male "] + ["male", "male ", "female"] * 33, ["sex=female", "sex=male"]),
        ("seen", [f"2020-01-{1 + i % 9:02}" for i in ROWS], []),
        ("row", ROWS, []),
        ("smoker", ["yes", ""] * 50, ["smoker=yes", "smoker missing"]),
        ("region", ["NA", "EU"] * 50, ["region=EU", "region missing"]),
        ("index", np.r_[100, SIZE[1:] + 100], ["index"]),
        ("dose", ROWS * 37 % 100 + 1, ["dose"]),
        ("age", ["<18", "18", ">18", "18"] * 25, ["age=18", "age=<18", "age=>18"]),
    ],
)
def test_kinds_of_column(csv, name, values, features):
    assert load(csv(size=SIZE, **{name: values}, label=LABEL)).schemas[0].names[1:] == features


def test_flags_overrule_the_roles(csv):
    path = csv(n=ROWS, size=SIZE, site=ROWS % 10, tag=[f"t{i}" for i in ROWS], label=LABEL)
    assert load(path, columns=("N", "size")).schemas[0].names == ["n", "size"]
    assert load(path, ignore=("site",)).schemas[0].names == ["size"]
    data = load(path, id="tag", group="site")
    assert data.schemas[0].names == ["size"]
    assert len({id_[-1] for id_ in data.test.ids}) == 2
    for flag in ({"columns": ("size", "sise")}, {"ignore": ("sise",)}, {"group": "sise"}):
        with pytest.raises(UsageError, match=r"no column 'sise'.*n, size"):
            load(path, **flag)


@pytest.mark.parametrize("name", ["subject", "Patient ID", "recording_no", "id"])
def test_an_evident_group_is_found_unasked(csv, name):
    data = load(csv(size=SIZE, **{name: ROWS % 10}, label=LABEL))
    assert data.schemas[0].names == ["size"]
    assert len(set(data.test.ids % 10)) == len(set(data.test.groups)) == 2


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["01", "1", "1E2", "100"], ("01", "1", "100", "1E2")),
        (["1.1", "1.10", "2.1", "NA"], ("1.1", "1.10", "2.1")),
        (["+", "-", "None", ""], ("+", "-", "None")),
        (["pos", "neg", "pos", "pos "], ("neg", "pos")),
        (["CM7", "Cm7", "G7", "G7"], ("CM7", "Cm7", "G7")),
        (["a", "A", "b", "B"], ("A", "B", "a", "b")),
    ],
)
def test_labels_stay_as_spelt(csv, labels, classes):
    data = load(csv(size=SIZE, label=labels * 25))
    assert data.classes == classes
    assert np.count_nonzero(data.train.y == UNLABELLED) == 25 * (labels[-1] in ("NA", ""))


def test_the_names_are_part_of_the_fingerprint(csv):
    def fingerprint(*names):
        columns = dict(zip(names, (SIZE, SIZE[::-1], LABEL), strict=True))
        return load(csv(**columns)).description["fingerprint"]

    assert fingerprint("a", "b", "label") == fingerprint("A", "B", "class")
    assert fingerprint("a", "b", "label") != fingerprint("b", "a", "label")


def test_every_input_row_is_kept_with_its_id(csv):
    (schema,) = load(csv(a=SIZE, b=SIZE[::-1], label=LABEL)).schemas
    x, ids, *_ = read_inputs(csv("id,b,a\ns0,,\ns1,1,2\n,,\n007,3,4\n"), schema)
    assert (ids.tolist(), x[1:].tolist()) == (["s0", "s1", "007"], [[2, 1], [4, 3]])
    assert x[0].tolist() == [column.fill for column in schema.columns]
    assert read_inputs(csv("b,a\n1,2\n,\n\n3,4\n"), schema).ids.tolist() == [1, 2, 3]
    assert read_inputs(csv("b,a\n"), schema).x.shape == (0, 2)


def test_an_unseen_category_is_none_of_the_levels_with_a_warning(csv, feature_stats):
    with pytest.warns(UserWarning, match="'sex'.*other"):
        x = read_inputs(
            csv("age,sex,size\n1,MALE,2\n3,other,4\n"), load(feature_stats).schemas[0]
        ).x
    assert x.tolist() == [[1, 0, 0, 1, 2], [3, 0, 0, 0, 4]]


@pytest.mark.parametrize("library", ["pyarrow", "pandas", "polars"])
def test_data_frames_read_like_a_file_and_are_matched_by_name(feature_stats, library):
    module = pytest.importorskip(library)
    frame = module.table if library == "pyarrow" else module.DataFrame
    file, data = load(feature_stats), load(frame(SURVEY))
    assert data.description["fingerprint"] == file.description["fingerprint"]
    (schema,), expected = data.schemas, read_inputs(feature_stats, file.schemas[0]).x
    assert_array_equal(schema.convert(frame(dict(reversed(SURVEY.items())))), expected)
    assert schema.convert(frame(SURVEY)[:0]).shape == (0, 5)
    with pytest.raises(UsageError, match="trained on: sex, size"):
        schema.convert(frame({"age": [1]}))


def test_a_pandas_index_gives_ids_and_is_no_feature():
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"size": SIZE, "class": ROWS % 3, "label": LABEL}, ROWS[::-1] * 5)
    data = load((frame[["size", "class"]], frame["label"]))
    assert (data.schemas[0].names, data.classes) == (["size", "class"], ("sick", "well"))
    assert_array_equal(data.test.x[:, 0], frame["size"][data.test.ids.astype(int)])


def test_parquet(feature_stats, tmp_path):
    parquet.write_table(pa.table(SURVEY), path := tmp_path / "survey.parquet")
    assert load(path).description["fingerprint"] == load(feature_stats).description["fingerprint"]
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UsageError, match="truncated"):
        load(path)


def test_a_plain_array_keeps_every_column():
    x = np.column_stack([ROWS, np.ones(100), np.full(100, np.nan)])
    for array in (x, x.astype(object)):
        (schema,) = from_arrays(array, ROWS % 2, paired=False, validation=False).schemas
        assert schema.names == ["1", "2", "3", "3 missing"]
        with pytest.raises(UsageError, match=r"shape \(n, 3\)"):
            schema.convert(x[:, :2])


def test_a_schema_survives_json_and_pickle(feature_stats):
    for data in (load(feature_stats), load((SIZE.reshape(-1, 1, 1), LABEL))):
        (schema,) = data.schemas
        assert schema_from_json(json.loads(json.dumps(schema.to_json()))) == schema
        assert pickle.loads(pickle.dumps(schema)) == schema


def test_a_unit_in_the_cells_is_read_and_a_model_refuses_any_other(csv):
    data = load(csv(mass=[f"{value} kg" for value in SIZE], label=LABEL))
    (schema,) = data.schemas
    assert schema.names == ["mass [kg]"]
    assert_array_equal(data.test.x[:, 0], SIZE[data.test.ids - 1])
    assert read_inputs(csv("n;mass\na;1,5kg\nb;2\n"), schema).x.tolist() == [[1.5], [2]]
    with pytest.raises(UsageError, match="'3 lb' is not a number of kg"):
        read_inputs(csv("id,mass\n1,3 lb\n"), schema)


@pytest.mark.parametrize("unit", ["°C", "m2", "mg/dL"])
def test_units_among_gaps_and_decimal_commas(csv, unit):
    cells = ["NA" if i % 3 else f"{value} {unit}".replace(".", ",") for i, value in enumerate(SIZE)]
    path = csv("level;label\n" + "".join(f"{a};{b}\n" for a, b in zip(cells, LABEL, strict=True)))
    assert_array_equal(read_inputs(path, load(path).schemas[0]).x[::3, 0], SIZE[::3])


@pytest.mark.parametrize(("usual", "rare"), [(" kg", " g"), (" g", " kg"), ("", " kg")])
def test_mixed_units_are_refused_at_the_first_rare_one(csv, usual, rare):
    cells = [f"{value}{rare if i % 5 == 4 else usual}" for i, value in enumerate(SIZE)]
    with pytest.raises(UsageError, match=f"line 6, column mass: '{cells[4]}'"):
        load(csv(mass=cells, size=SIZE, label=LABEL))


@pytest.mark.parametrize("name", [None, "account"])
@pytest.mark.parametrize("index", [SIZE, ROWS * 70, ROWS % 5], ids=["floats", "steps", "repeats"])
def test_no_kind_of_index_is_a_feature(tmp_path, name, index):
    pandas = pytest.importorskip("pandas")
    frame = pandas.DataFrame({"size": SIZE, "label": LABEL}, pandas.Index(index, name=name))
    frame.to_parquet(path := tmp_path / "frame.parquet")
    assert load(frame).schemas[0].names == load(path).schemas[0].names == ["size"]
    assert load(frame, columns=("size", name or "index")).schemas[0].shape == (2,)
    (unnamed,) = load((SIZE[:, None], LABEL)).schemas
    assert_array_equal(unnamed.convert(frame[["size"]]), SIZE[:, None])


def test_labels_whose_index_is_in_another_order_are_refused():
    pandas = pytest.importorskip("pandas")
    x, y = pandas.DataFrame({"size": SIZE}), pandas.Series(ROWS % 2)[::-1]
    with pytest.raises(UsageError, match="one index in two orders"):
        load((x, y))
    data = from_arrays(x, y, paired=False, validation=False)  # By position, as in scikit-learn.
    assert_array_equal(data.train.y, data.train.ids % 2)


def test_polars_categoricals_keep_their_kind_and_their_gaps():
    polars = pytest.importorskip("polars")
    site = polars.Series(["1", "7", None, "7"] * 25, dtype=polars.Categorical)
    frame = polars.DataFrame({"site": site, "size": SIZE, "label": LABEL})
    assert load(frame).schemas[0].names == ["site=1", "site=7", "site missing", "size"]
