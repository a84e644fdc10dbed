"""Files as the field's own libraries write them."""

import json

import anndata
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from sae_jax.data import Source, load_labelled, load_unlabelled, read_inputs
from sae_jax.errors import UsageError

X = np.random.default_rng(0).normal(size=(60, 6)).round(4)
LABEL = np.where(X[:, 0] > 0, "up", "down")
FRAME = pd.DataFrame(X).add_prefix("g").assign(label=LABEL)


def load(data, **options):
    return load_labelled(Source(data, **options), validation=False)


def write_workbook(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["A survey"]}).to_excel(book, sheet_name="Notes", index=False)
        FRAME.to_excel(book, sheet_name="Data", index=False, startrow=3)
        book.sheets["Data"]["A2"] = "A title"


def write_anndata(path):
    cells = pd.DataFrame({"label": LABEL, "n_counts": X[:, 1] ** 2}, [f"c{n}" for n in range(60)])
    genes = pd.DataFrame(index=FRAME.columns[:-1])
    data = anndata.AnnData(scipy.sparse.csr_matrix(X), cells, genes, obsm={"X_pca": 2 * X[:, :4]})
    data.write_h5ad(path)


TABLES = {
    "a.xlsx": write_workbook,
    "a.h5ad": write_anndata,
    "a.jsonl": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "a.jsonl.gz": lambda path: FRAME.to_json(path, orient="records", lines=True),
    "a.feather": FRAME.to_feather,
}


@pytest.mark.parametrize("name", TABLES)
def test_a_table_is_the_same_in_any_format(tmp_path, name):
    TABLES[name](tmp_path / name)
    expected = load(FRAME)
    assert load(tmp_path / name).description["fingerprint"] == expected.description["fingerprint"]
    assert_array_equal(read_inputs(str(tmp_path / name), expected.schemas[0]).x, X)
    (tmp_path / name).write_bytes((tmp_path / name).read_bytes()[:-40])
    with pytest.raises(UsageError, match=name):
        load(tmp_path / name)


def test_an_embedding_of_an_anndata_file(tmp_path):
    write_anndata(path := tmp_path / "a.h5ad")
    (schema,) = load(path, columns=["X_pca"]).schemas
    x, ids, *_ = read_inputs(str(path), schema)
    assert_array_equal(x, 2 * X[:, :4])
    assert ids[7] == "c7"


def test_tables_in_a_folder_keep_the_splits_of_their_names(tmp_path):
    FRAME[:45].to_csv(tmp_path / "train.csv", index=False)
    FRAME[45:].iloc[:, ::-1].to_csv(tmp_path / "test.csv", index=False, sep=";")
    assert_array_equal(load(tmp_path).test.x, X[45:])


CELLS = {
    "list": lambda row: str(row.tolist()),
    "numpy": lambda row: np.array2string(row, max_line_width=30),
    "torch": lambda row: f"tensor({row.tolist()}, dtype=torch.float64)",
    "postgres": lambda row: "{" + ",".join(map(str, row)) + "}",
    "spaces": lambda row: " ".join(map(str, row)),
    "bars": lambda row: "|".join(map(str, row)),
}


@pytest.mark.parametrize("form", CELLS)
@pytest.mark.parametrize("separator", ",;\t")
def test_vectors_in_text_cells_are_the_view(tmp_path, form, separator):
    columns = {"n_tokens": np.arange(60) % 9, "embedding": [*map(CELLS[form], X)], "label": LABEL}
    pd.DataFrame(columns).to_csv(path := tmp_path / "a.csv", index=False, sep=separator)
    data = load(path)
    assert_array_equal(data.test.x, X[data.test.ids - 1])
    assert_array_equal(read_inputs(str(path), data.schemas[0]).x, X)


def test_vectors_in_json_lines_and_in_a_frame(tmp_path):
    rows = [{"v": x.tolist(), "other": [0.5, 1], "label": y} for x, y in zip(X, LABEL, strict=True)]
    (path := tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = load(path, columns=["v"])
    assert_array_equal(data.test.y, data.test.x[:, 0] > 0)
    assert_array_equal(data.schemas[0].convert(pd.DataFrame(rows)), X)


@pytest.mark.parametrize(("header", "ending"), [("", "\n"), ("60 6\n", " \n"), ("", "\r\n")])
def test_word_vectors_may_have_any_words(tmp_path, header, ending):
    words = ["the", ",", '"yes', "#", "NA", "1990", "label", 'no"', *(f"w{n}" for n in range(52))]
    lines = (f"{word} {' '.join(map(str, x))}{ending}" for word, x in zip(words, X, strict=True))
    (path := tmp_path / "words.vec").write_bytes((header + "".join(lines)).encode())
    x, ids, *_ = read_inputs(str(path), load_unlabelled(Source(path), validation=True).schemas[0])
    assert_allclose(x, X, rtol=1e-6)
    assert ids.tolist() == words


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.h5", "HDF5.*h5py"), ("a.MAT", "MATLAB.*loadmat"), ("a.pt", "PyTorch.*torch.load")],
)
@pytest.mark.parametrize("in_folder", [False, True])
def test_another_binary_format_is_named_with_its_conversion(tmp_path, name, message, in_folder):
    (tmp_path / name).write_bytes(b"\x89\x00 never opened")
    with pytest.raises(UsageError, match=message):
        load(tmp_path if in_folder else tmp_path / name)


def test_a_value_past_a_detection_limit_is_read_as_the_limit(csv):
    levels = np.abs(X[:, 1])
    path = csv(ppm=[f"<{v}" if v < 0.5 else v for v in levels], label=LABEL)
    assert_array_equal(read_inputs(path, load(path).schemas[0]).x[:, 0], levels)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_an_empty_cell_among_vectors_is_a_row_of_gaps(tmp_path, name):
    cells = [None if row in (0, 7, 8) else vector for row, vector in enumerate(X.tolist())]
    frame = pd.DataFrame({"vector": cells, "label": LABEL})
    getattr(frame, f"to_{name[2:]}")(tmp_path / name, index=False)
    expected = np.where(np.isin(np.arange(60), (0, 7, 8))[:, None], np.nan, X)
    assert_array_equal(read_inputs(Source(tmp_path / name)).x, expected)
    assert load_unlabelled(Source(tmp_path / name), validation=True).left_out["padding"] == 3
