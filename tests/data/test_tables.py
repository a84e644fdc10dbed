import gzip
import re

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from sae_jax.data import UNLABELLED, Source, limits, load_labelled, load_paired, read_inputs
from sae_jax.errors import UsageError

X = np.array([[i - 5.25, 1000.5 + i] for i in range(20)])
LABELS = ["café"] * 9 + [""] + ["oak"] * 10
CLEAN = "Size,Mass,Kind\n" + "".join(f"{a},{b},{c}\n" for (a, b), c in zip(X, LABELS, strict=True))
GERMAN = CLEAN.replace(",", ";").replace(".", ",")
HEADERLESS = CLEAN.partition("\n")[2]


def each_line(edit):
    return "".join(edit(i, line) + "\n" for i, line in enumerate(CLEAN.splitlines()))


SAME_CONTENT = {
    "semicolons and decimal commas": GERMAN,
    "thousands points": GERMAN.replace(";10", ";1.0"),
    "thousands spaces": GERMAN.replace(";10", ";1\u00a00"),
    "quoted thousands": re.sub(r",1(0[\d.]+)", r',"1,\1"', CLEAN),
    "quoted decimal commas": re.sub(r"(-?\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces": CLEAN.replace(",", " , "),
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "separator hint": "sep=;\n" + GERMAN,
    "title": "Trees, by kind, 2024\n\n" + GERMAN,
    "padded title": "Kind,,\nYear,2024,\n" + CLEAN,
    "units": CLEAN.replace("Kind\n", "Kind\nm,kg,\n"),
    "empty rows": CLEAN.replace("oak\n", "oak\n\n") + ",,\n,,\n",
    "aligned with spaces": CLEAN.replace(",\n", ",NA\n").replace(",", "   ").replace("\n", " \n "),
    "NumPy's header": "# Trees\n# " + CLEAN,
    "R's header": each_line(lambda i, line: f'"{i}",{line}' if i else line),
    "quotes after spaces": CLEAN.replace(",oak", ', "oak"'),
    "a line of spaces": CLEAN.replace("oak\n", "oak\n  \n", 1),
    "dashes for units": CLEAN.replace("Kind\n", "Kind\n-,-,\n"),
    "trimmed rows": CLEAN.replace(",\n", "\n"),
    "footnote": CLEAN + "\nSource: a survey\n",
    "trailing minus": re.sub(r"-([\d.]+)", r"\1-", CLEAN),
    "labels in another case": CLEAN.replace("oak", "Oak ", 1),
    "empty columns": each_line(lambda _, line: f",{line},,"),
    "header in capitals": CLEAN.replace("Size,Mass,Kind", "SIZE,MASS,KIND"),
    "numbers as names": CLEAN.replace("Size,Mass", "400,410"),
    "repeated header": CLEAN.replace(",\n", ",\nSize,Mass,Kind\n"),
    "row numbers": each_line(lambda i, line: f"{i or ''},{line}"),
    "remarks": each_line(lambda i, line: f"{line},{'fine' if i else 'Remarks'}"),
    "totals": CLEAN + f"{X[:, 0].sum()},{X[:, 1].sum()},Total\n",
    "typeset minus": CLEAN.replace("-", "\u2212"),
    "accountants' negatives": re.sub(r"-([\d.]+)", r"($\1)", CLEAN),
    "decomposed accents": CLEAN.replace("é", "e\u0301", 3),
}


def load(path, label="kind", **options):
    return load_labelled(Source(path, label=label, **options), validation=True)


def assert_same_examples(data, other):
    assert data.classes == other.classes
    for mine, theirs in zip(
        *([d.train.x, d.train.y, d.test.x, d.test.y] for d in (data, other)), strict=True
    ):
        assert_array_equal(mine, theirs, strict=True)


def test_a_clean_file(csv):
    data = load(csv(CLEAN))
    assert data.classes == ("café", "oak")
    assert data.train.x[data.train.y == UNLABELLED].tolist() == [X[9].tolist()]
    assert_array_equal(data.test.y, data.test.x[:, 0] > 4)
    assert_array_equal(read_inputs(csv(CLEAN), data.schemas[0]).x, X, strict=True)


@pytest.mark.parametrize("text", SAME_CONTENT.values(), ids=SAME_CONTENT)
def test_a_spreadsheets_habits_change_nothing(csv, text):
    clean, data = load(csv(CLEAN)), load(csv(text))
    assert_same_examples(data, clean)
    assert_array_equal(read_inputs(csv(text), data.schemas[0]).x, X)


def test_no_header(csv):
    data = load(csv(HEADERLESS), label="3")
    assert_same_examples(data, load(csv(CLEAN)))
    assert_array_equal(read_inputs(csv(HEADERLESS), data.schemas[0]).x, X)
    with pytest.raises(UsageError, match="--label=1 to --label=3"):
        load(csv(HEADERLESS), label=None)


def test_a_column_called_label_is_the_default_and_integers_stay_integers(csv):
    text = CLEAN.replace("Kind", "Label").replace("café", "10").replace("oak", "2.0")
    assert repr(load(csv(text), label=None).classes) == "(2, 10)"


def test_inputs_match_by_name(csv):
    reading = load(csv(CLEAN)).schemas[0]
    assert read_inputs(csv("New trees\nnote;MASS;size\nx;2,5;1\n"), reading).x.tolist() == [
        [1, 2.5]
    ]
    assert read_inputs(csv("1,2.5\n"), reading).x.tolist() == [[1, 2.5]]
    with pytest.raises(UsageError, match="trained on: Mass"):
        read_inputs(csv("Size,Weight\n1,2\n"), reading)


@pytest.mark.parametrize(("decimal", "value"), [("point", 1.234), ("comma", 1234)])
def test_an_ambiguous_number_needs_the_flag(csv, decimal, value):
    path = csv("a;kind\n" + "1.234;x\n1.234;y\n" * 5)
    with pytest.raises(UsageError, match=r"line 2: '1.234' could be 1.234 or 1234.*--decimal"):
        load(path)
    data = load(path, decimal=decimal)
    assert data.train.x[0, 0] == read_inputs(path, data.schemas[0]).x[0, 0] == value


def test_one_column_with_decimal_commas_is_not_taken_for_two(csv):
    second = csv("Price\n" + "2,5\n" * 20, "second.csv")
    with pytest.raises(UsageError, match="one number or two"):
        load_paired(Source(csv(GERMAN), second))
    data = load_paired(Source(csv(GERMAN), second, decimal="comma"))
    assert data.test.y.tolist() == [[2.5]] * 4


@pytest.mark.parametrize("header", ["", "u,v\n", "0,1\n", "A title\n", "A title\nu,v\n"])
def test_two_files_are_two_views(csv, header):
    second = csv(header + "".join(f"{2 * a},{2 * b}\n" for a, b in X), "second.csv")
    data = load_paired(Source(csv(CLEAN), second, ignore=("kind",)))
    assert_array_equal(data.train.y, 2 * data.train.x)
    assert sum(data.description["sizes"].values()) == 20


def test_the_label_column_can_be_the_second_view(csv):
    data = load_paired(Source(csv(CLEAN), label="mass", columns=("size",)))
    assert_array_equal(data.train.y, data.train.x + 1005.75)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("Size,Mass,Kind\n", "no examples below it"),
        (CLEAN.replace(",", " "), "line 11: a value is missing"),
        (CLEAN.replace("1001.5", "1OO1.5"), "line 3, column Mass: '1OO1.5' is not a finite"),
        (CLEAN.replace("1001.5", "\x1b[2J"), r"line 3, column Mass: '\\x1b"),
        (CLEAN.replace("Kind", "Sort"), "no column 'kind'.*Size, Mass, Sort"),
        (CLEAN.replace("Mass", "Size"), "two columns named 'Size'"),
        (CLEAN.replace("1001.5", "inf"), "line 3, column Mass: 'inf' is not a finite number"),
        (CLEAN.replace("1001.5", "1001,5"), "line 3: 4 values"),
        (GERMAN.replace("1001,5", "1001.5"), "line 3, column Mass: .* decimal comma"),
        (CLEAN.replace("1002.5,café", '1002.5,"café'), "line 4: .* unclosed quotation mark"),
        (CLEAN.replace("Size,Mass,Kind", "Size,Kind,Tree"), "continuous"),
    ],
    ids=lambda value: "text" if "\n" in value else value,
)
def test_faults_are_located(csv, text, message):
    with pytest.raises(UsageError, match=message):
        load(csv(text))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_other_encodings_are_refused_with_the_fix(csv, encoding):
    with pytest.raises(UsageError, match="CSV UTF-8"):
        load(csv(CLEAN, encoding=encoding))
    assert_same_examples(load(csv(CLEAN, encoding=encoding), encoding=encoding), load(csv(CLEAN)))


def test_the_size_limit(csv, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CSV_BYTES", 100)
    with pytest.raises(UsageError, match="limit for a CSV"):
        load(csv(CLEAN))


def test_a_row_longer_than_the_csv_modules_field_limit(csv):
    row = ",".join(["0.123456789012345"] * 8000)
    assert read_inputs(csv(f"{row}\n{row}\n")).x.shape == (2, 8000)


@pytest.mark.parametrize("label_at", [0, 2, 4])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
def test_tidy_and_quoted_files_give_the_same_examples(csv, rng, label_at, ending):
    x = rng.normal(size=(60, 4)) * [1e-30, 1, 1e6, 1e30]
    rows = [["a", "b", "c", "d"], *([*map(repr, row)] for row in x.tolist())]
    for row, label in zip(rows, ["kind", *["# 1", " a b ", ""] * 20], strict=True):
        row.insert(label_at, label)
    tidy, quoted = (
        load(
            csv(ending.join(",".join(f"{q}{cell}{q}" for cell in row) for row in rows), f"{n}.csv")
        )
        for n, q in enumerate(("", '"'))
    )
    assert tidy.classes == ("# 1", "a b")
    assert tidy.description["fingerprint"] == quoted.description["fingerprint"]
    assert_array_equal(read_inputs(tidy.description["source"], tidy.schemas[0]).x, x)


def test_any_suffix_and_compression(csv, tmp_path):
    (tmp_path / "trees.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    for path in (csv(CLEAN, "trees.data"), csv(CLEAN, "trees"), tmp_path / "trees.csv.gz"):
        assert_same_examples(load(path), load(csv(CLEAN)))


def test_a_header_of_numbers_is_asked_about_unless_it_is_an_even_series(csv, rng):
    def path(header):
        rows = rng.normal(size=(30, header.count(",") + 1))
        return csv("".join(",".join(map(str, row)) + "\n" for row in [[header], *rows]))

    with pytest.raises(UsageError, match="--header or --noheader"):
        read_inputs(path("400,450,520"))
    assert len(read_inputs(Source(path("400,450,520"), header=True)).x) == 30
    assert len(read_inputs(Source(path("400,450,520"), header=False)).x) == 31
    assert len(read_inputs(path("1990,1991,1992,1993,1994,1995")).x) == 30
    assert len(read_inputs(path("0,1,2,3,4,5,0")).x) == 30


@pytest.mark.parametrize(("header", "label"), [("cap,smell,eat\n", "eat"), ("", "3")])
def test_a_table_of_nothing_but_words(csv, header, label):
    data = load(csv(header + "flat,none,yes\nround,foul,no\n" * 10), label=label)
    assert sum(data.description["sizes"].values()) == 20
    assert data.classes == ("no", "yes")


@pytest.mark.parametrize(("header", "label"), [("age,sex,ticket,kind\n", "kind"), ("", "4")])
def test_an_odd_first_example_is_neither_a_header_nor_units(csv, header, label):
    rows = [
        f"{20 + i % 7},{'fm'[i % 2]},{'A/' * (i % 5 == 0)}{i * 13},{'xy'[i % 2]}" for i in range(40)
    ]
    text = header + "\n".join(rows).replace("20", "NA", 1)
    assert sum(load(csv(text), label=label).description["sizes"].values()) == 40


def test_a_quoted_text_may_have_lines_that_look_like_rows(tmp_path):
    texts = [f'Row {n} is "good"\nand, after that, {n} more' for n in range(30)]
    pd.DataFrame({"size": np.arange(30) ** 2, "text": texts}).to_csv(
        tmp_path / "a.csv", index=False
    )
    assert_array_equal(read_inputs(str(tmp_path / "a.csv")).x[:, 0], np.arange(30) ** 2)
