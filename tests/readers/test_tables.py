import pickle

import dask
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from streampca import InputError
from streampca.readers import arrow, csv, read

CLEAN = "town,rain,sun\nAyr,1.5,20\nBude,2.25,30\nCork,-3,40\n"
NUMBERS = [[1.5, 20], [2.25, 30], [-3, 40]]


@pytest.fixture
def table(tmp_path):
    def write(text, name="t.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return write


def test_a_dataframe_keeps_its_labels(values):
    index = pd.date_range("2000", periods=3, tz="UTC", name="day")
    frame = pd.DataFrame({"a": [1, 2, 3], "kind": list("xyz"), "b": pd.array([1, None, 3], "Int64")}, index)
    source = read(frame)
    assert (source.fields[0].dims, source.kind) == (("day", "feature"), "dataframe")
    assert source.labels.indexes["day"].equals(index)
    assert list(source.labels.indexes["feature"]) == ["a", "b"]
    assert list(source.labels.kind.values) == list("xyz")
    assert_array_equal(values(source), [[1, 1], [2, np.nan], [3, 3]])
    assert_array_equal(values(read(frame, ["b", "a"]))[1], [np.nan, 2])


def test_a_float32_frame_with_multiindexes_is_not_copied(values):
    levels = [pd.MultiIndex.from_product([["a", "b"], [1, 2]], names=list(names)) for names in ("pq", "rs")]
    frame = pd.DataFrame(np.ones((4, 4), "f4"), *levels)
    source = read(frame)
    assert source.labels.indexes["sample"].equals(frame.index)
    assert source.labels.indexes["feature"].equals(frame.columns)
    assert np.shares_memory(values(source), frame.to_numpy())


def test_a_stray_word_in_a_dataframe():
    frame = pd.DataFrame({"a": [1, 2, 3], "b": [1.5, "broken", 2.5]})
    with pytest.raises(InputError, match=r"'b'.*'broken'.*row 2"):
        read(frame)
    assert read(frame, "a").n_features == 1


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", ";").replace(".", ","),
        CLEAN.replace(",", ", "),
        "sep=;\r\n" + CLEAN.replace(",", ";"),
        CLEAN.replace("\n", ",\n"),
        "\n" + CLEAN.replace("\n", "\n\n,,\n"),
        CLEAN.replace("town", '""'),
        CLEAN.replace("town,", ""),
        CLEAN.replace("Bude", '"Bude,\nNorth"').rstrip(),
    ],
)
@pytest.mark.parametrize("block", [8, 1 << 20])
def test_tables_as_people_save_them(table, values, monkeypatch, text, block):
    monkeypatch.setattr(csv, "BLOCK_BYTES", block)
    source = read(table(text))
    assert list(source.labels.feature.values) == ["rain", "sun"]
    assert_array_equal(values(source), NUMBERS)
    assert_array_equal(source.fields[0].array[1:, 1:], [[30], [40]])


@pytest.mark.parametrize(
    "text, message",
    [
        (CLEAN.replace("30", "cloudy"), r"'sun'.*'cloudy'.*row 2"),
        (CLEAN.replace("20", "cloudy"), "'sun'"),
        (CLEAN.replace("0\n", "0%\n"), r"'sun'.*'20%'"),
        ("a;b\n1,5;1\n1.234,5;2\n", r"'1\.234,5'.*row 2"),
        ("Weather\n" + CLEAN, "title"),
        ("Weather,,\n" + CLEAN, "title"),
        (CLEAN.partition("\n")[2], "header=False"),
        (CLEAN.replace("2.25", "2,25"), "does not fit"),
        (CLEAN.replace("sun", "rain"), "two columns"),
        (CLEAN.encode("utf-16"), "UTF-8"),
        (CLEAN + "Deal,1,10\nAll,1.75,100\n", "total"),
        ("a,b\n", "no rows"),
        ("", "empty"),
    ],
)
@pytest.mark.parametrize("block", [8, 1 << 20])
def test_tables_that_are_refused(table, monkeypatch, text, message, block):
    monkeypatch.setattr(csv, "BLOCK_BYTES", block)
    with pytest.raises(InputError, match=message):
        read(table(text))


@pytest.mark.parametrize(
    "label", ["01.02.2024", "1/2/24", "Jan 2020", "Run 1", "E1", "12:30", "2020-Q1", "4b"]
)
def test_labels_with_digits_are_labels(table, label):
    assert read(table(f"a,b\n{label},1\n")).labels.a.item() == label


@pytest.mark.parametrize("number", ["1,234.5", "1.234,5", "1 234", "$3", "(3.5)", "12 kg", "<0.1", "\u22123"])
def test_dressed_numbers_are_not_labels(table, number):
    with pytest.raises(InputError, match="not a plain number"):
        read(table(f'a,b\n"{number}",1\n'))


def test_several_tables_are_matched_by_column_name(table, tmp_path, values):
    table("day,a,b\n2000-01-01,1,2\n", "t2.csv")
    table("b,a,day\n4,3,2000-01-02\n", "t10.csv")
    source = read(tmp_path)
    assert_array_equal(values(source), [[1, 2], [3, 4]])
    assert_array_equal(source.labels.day, pd.date_range("2000", periods=2))
    table("a,c\n1,2\n", "t11.csv")
    with pytest.raises(InputError, match=r"t11\.csv differ.*'b', 'c'"):
        read(tmp_path)


def test_parquet_columns_and_index(tmp_path, values):
    pytest.importorskip("pyarrow")
    frame = pd.DataFrame({"a": [1, 2], "kind": ["x", "y"], "b": [0.5, None]}, pd.Index([7, 9], name="id"))
    frame.to_parquet(tmp_path / "t")
    source = read(tmp_path / "t")
    assert_array_equal(values(source), frame[["a", "b"]])
    assert (list(source.labels.id.values), list(source.labels.kind.values)) == ([7, 9], ["x", "y"])


def test_embeddings(tmp_path, values):
    pytest.importorskip("pyarrow")
    pd.DataFrame({"id": [5, 6, 7], "e": [[1.0, 2], None, [3, 4]]}).to_parquet(tmp_path / "t")
    source = read(tmp_path / "t")
    assert_array_equal(values(source), [[1, 2], [np.nan, np.nan], [3, 4]])
    assert list(source.labels.id.values) == [5, 6, 7]
    pd.DataFrame({"e": [[1.0, 2], [3], [4, 5, 6]]}).to_parquet(tmp_path / "t")
    with pytest.raises(InputError, match="same length"):
        values(read(tmp_path / "t"))


@given(
    as_list=st.booleans(),
    group=st.sampled_from([4, 17, 40]),
    spans=st.lists(st.tuples(st.integers(0, 39), st.integers(1, 15), st.integers(0, 4)), min_size=1),
)
def test_parquet_rows_in_any_order(tmp_path_factory, as_list, group, spans):
    pytest.importorskip("pyarrow")
    matrix = np.arange(200, dtype="f4").reshape(40, 5)
    frame = pd.DataFrame({"e": list(matrix)}) if as_list else pd.DataFrame(matrix, columns=list("abcde"))
    path = tmp_path_factory.mktemp("parquet") / "t"
    frame.to_parquet(path, row_group_size=group)
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "BATCH_BYTES": 40,
            "WHOLE_GROUP_BYTES": 200,
            "BATCH_COLUMNS": 2,
            "HEAD_ROWS": 3,
        }.items():
            patch.setattr(arrow, name, value)
        array = read(path).fields[0].array
        for start, length, column in spans:
            assert_array_equal(
                array[start : start + length, column:], matrix[start : start + length, column:]
            )
        assert_array_equal(pickle.loads(pickle.dumps(array))[...], matrix)
    assert array.dtype == np.float32


@pytest.mark.parametrize("block", [4, 1 << 20])
def test_a_missing_sample_keeps_its_row(table, values, monkeypatch, block):
    monkeypatch.setattr(csv, "BLOCK_BYTES", block)
    gap = [np.nan, np.nan]
    source = read(table("a,b\n1,2\nNA,NA\n\n3,5\n,\n4,\nNA,NA\n,\n\n,\n,\n"))
    assert_array_equal(values(source), [[1, 2], gap, [3, 5], gap, [4, np.nan], gap])


def test_a_first_line_of_data_is_noticed_among_text_columns(table):
    rows = "2020-01-02,south,B,3.5,4.5\n"
    for first in ("2020-01-01,north,A,1.5,2.5\n", "2020-01-01,north,A,NA,2.5\n"):
        with pytest.raises(InputError, match="header=False"):
            read(table(first + rows))
    assert read(table("day,side,kind,rain,2020\n" + rows)).n_features == 2


def test_parquet_rows_that_are_passed_over_spill_to_dasks_folder(tmp_path, monkeypatch):
    pytest.importorskip("pyarrow")
    values = np.arange(6000.0).reshape(-1, 2)
    pd.DataFrame(values, columns=["a", "b"]).to_parquet(tmp_path / "t.parquet")
    monkeypatch.setattr(arrow, "WHOLE_GROUP_BYTES", 1)
    monkeypatch.setattr(arrow, "BATCH_BYTES", 1000)
    with dask.config.set({"temporary-directory": str(tmp_path / "scratch")}):
        assert_array_equal(read(tmp_path / "t.parquet").fields[0].array[2900:], values[2900:])
    assert (tmp_path / "scratch").is_dir()
