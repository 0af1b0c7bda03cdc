"""Compressed files, workbooks, and the options `sep`, `encoding`, `skip_rows` and `sheet`."""

import gc
import gzip
import pickle
import re
import zipfile

import dask
import fsspec
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import streampca as sp
from streampca.readers import csv, plain_text, read

VALUES = np.random.default_rng(0).normal(size=(40, 3)).round(4)
FRAME = pd.DataFrame(VALUES, pd.Index([f"Orléans {row}" for row in range(40)], name="town"), ["a", "b", "°C"])


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(data, frame=FRAME):
    assert data.feature.values.tolist() == list(frame)
    assert data.town.values.tolist() == list(frame.index)
    assert_allclose(data["data"], frame)


def write(path, text, encoding="utf-8"):
    with fsspec.open(str(path), "wb", compression="infer") as handle:
        handle.write(text.encode(encoding))
    return path


@given(
    sep=st.sampled_from([",", ";", "\t", "|", ":", " ", r"\s+"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-16-be"]),
    ends=st.lists(st.sampled_from(["\n", "\r\n", "\r"]), min_size=1, max_size=2),
    suffix=st.sampled_from(["", ".gz", ".bz2", ".xz"]),
    title=st.lists(st.sampled_from(["", 'A 5" gauge', "1,2,3"]), max_size=3),
    block=st.sampled_from([333, 1000, 1 << 20]),
)
def test_any_mixture_of_options(tmp_path_factory, sep, encoding, ends, suffix, title, block):
    lines = FRAME.to_csv(sep="~", quoting=2).replace("~", " \t " if sep == r"\s+" else sep).splitlines()
    lines = [*title, *(line if sep == " " else " " + line for line in lines)]
    text = "".join(line + (ends[row % len(ends)] if line else "\r\n") for row, line in enumerate(lines))
    path = write(tmp_path_factory.mktemp("text") / f"t.csv{suffix}", text, encoding)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(csv, "BLOCK_BYTES", block)
        source = read(path, sep=sep, encoding=encoding, skip_rows=len(title))
    assert source.labels.town.values.tolist() == list(FRAME.index)
    assert_allclose(source.fields[0].array[...], VALUES)
    assert_allclose(source.fields[0].array[17:29, 1:], VALUES[17:29, 1:])


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
def test_compressed_files_of_pandas_by_name_folder_and_url(tmp_path, suffix):
    FRAME[:25].to_csv(f"1.csv.{suffix}"), FRAME[25:].to_csv(f"2.csv.{suffix}")
    check(sp.open(tmp_path))
    fsspec.filesystem("memory").put_file(f"1.csv.{suffix}", url := f"memory://{tmp_path.name}.csv.{suffix}")
    check(sp.open(url), FRAME[:25])


def test_a_compressed_file_is_unpacked_once_and_leaves_nothing(tmp_path, monkeypatch):
    FRAME.to_csv("t.csv.gz")
    calls, decoded = [], plain_text._decoded
    with monkeypatch.context() as patch, dask.config.set({"temporary-directory": str(tmp_path / "scratch")}):
        patch.setattr(csv, "BLOCK_BYTES", 64)
        patch.setattr(plain_text, "_decoded", lambda *args: calls.append(args) or decoded(*args))
        array = read("t.csv.gz").fields[0].array
    assert_allclose([array[row] for row in range(39, -1, -1)], VALUES[::-1])
    assert len(calls) == len(list((tmp_path / "scratch").iterdir())) == 1
    del array
    gc.collect()
    assert not list((tmp_path / "scratch").iterdir())
    assert_allclose(pickle.loads(pickle.dumps(read("t.csv.gz").fields[0].array))[...], VALUES)


def test_archives_that_are_refused(tmp_path):
    (tmp_path / "cut.csv.gz").write_bytes(gzip.compress(FRAME.to_csv().encode())[:-20])
    with pytest.raises(sp.InputError, match=r"cut\.csv\.gz.*truncated"):
        sp.open("cut.csv.gz")
    with zipfile.ZipFile("two.zip", "w") as archive:
        archive.writestr("a.csv", FRAME.to_csv()), archive.writestr("b.csv", FRAME.to_csv())
    with pytest.raises(sp.InputError, match="2 files") as refusal:
        sp.open("two.zip")
    check(sp.open(re.search(r"zip://\S+", str(refusal.value))[0]))


@pytest.mark.parametrize(
    "text, saved_as, options",
    [
        (FRAME.to_csv(), "cp1252", {"encoding": "cp1252"}),
        (FRAME.to_csv(sep="\t"), "utf-16", {"encoding": "utf-16"}),
        (FRAME.to_csv(), "utf-16-le", {"encoding": "utf-16-le"}),
        (FRAME.to_csv(sep=":"), "utf-8", {"sep": ":"}),
        ("Weather\n\n" + FRAME.to_csv(), "utf-8", {"skip_rows": 2}),
        ("Weather\n" + FRAME.to_csv(sep=";", decimal=","), "utf-8", {"skip_rows": 1}),
        ("Weather,,,\n" + FRAME.to_csv(), "utf-8", {"skip_rows": 1}),
        ("Year,2024\n" + FRAME.to_csv(), "utf-8", {"skip_rows": 1}),
        (",wet,wet too,warm\n" + FRAME.to_csv(), "utf-8", {"skip_rows": 1}),
    ],
    ids=range(9),
)
def test_a_refusal_names_the_option_that_reads_the_file(text, saved_as, options):
    write("t.csv", text, saved_as)
    with pytest.raises(sp.InputError, match=f"{next(iter(options))}="):
        sp.open("t.csv")
    check(sp.open("t.csv", **options))


def test_a_gap_between_spaces():
    assert_array_equal(sp.open(write("t.txt", "a b c\n1  3\n4 5 6\n"), sep=" ")["data"][0], [1, np.nan, 3])
    with pytest.raises(sp.InputError, match=r"row 1 .* fewer fields"):
        sp.open("t.txt", sep=r"\s+")
    assert_array_equal(sp.open(write("t.txt", "a b\n1  NA\n4 5\n"), sep=r"\s+")["data"][0], [1, np.nan])


@pytest.mark.parametrize(
    "option, value",
    [
        ("sep", "::"),
        ("sep", ""),
        ("encoding", "rot13"),
        ("encoding", "no"),
        ("skip_rows", -1),
        ("sheet", [0]),
    ],
)
def test_bad_options(option, value):
    with pytest.raises(sp.InputError, match=option):
        sp.open(write("t.csv", FRAME.to_csv()), **{option: value})


def test_a_model_remembers_how_its_files_are_read():
    def save(name, rows):
        return write(name, "Title\n" + rows.to_csv(sep=":"), "cp1252")

    options = {"sep": ":", "encoding": "cp1252", "skip_rows": np.int64(1), "missing_values": ["?", np.inf]}
    sp.PCA(2).fit(sp.open(save("1.csv.gz", FRAME[:25]), **options)).save("model.nc")
    model = sp.load("model.nc")
    save("2.csv.gz", FRAME[25:])
    model.update("*.csv.gz").update("*.csv.gz")
    assert_allclose(model.explained_variance_, np.linalg.eigvalsh(np.cov(VALUES.T))[:0:-1])
    model.transform("2.csv.gz", out="scores.csv")
    assert_allclose(
        model.inverse_transform("scores.csv")["data"], model.inverse_transform(model.transform(FRAME[25:]))
    )


def test_a_workbook():
    pytest.importorskip("openpyxl")
    frame = FRAME.assign(day=pd.date_range("2020-02-27", periods=40))
    frame.iloc[3, 1] = np.nan
    with pd.ExcelWriter("t.xlsx") as book:
        pd.DataFrame().to_excel(book, sheet_name="empty")
        frame.to_excel(book, sheet_name="2020", startrow=2, startcol=1)
    check(data := sp.open("t.xlsx"), frame.iloc[:, :3])
    assert_array_equal(data.day, frame.day)
    with pd.ExcelWriter("t.xlsx", mode="a") as book:
        FRAME.to_excel(book, sheet_name="titled", startrow=2)
        book.sheets["titled"]["A1"] = "Weather\nby town"
    with pytest.raises(sp.InputError, match=r"several sheets.*sheet=.*'2020', 'titled'$"):
        sp.open("t.xlsx")
    with pytest.raises(sp.InputError, match="no sheet 'other'"):
        sp.open("t.xlsx", sheet="other")
    with pytest.raises(sp.InputError, match="skip_rows="):
        sp.open("t.xlsx", sheet="titled")
    check(sp.open("t.xlsx", sheet=2, skip_rows=2))
    model = sp.PCA(2).fit(sp.open("t.xlsx", sheet="titled", skip_rows=1))
    assert_allclose(model.transform("t.xlsx"), sp.PCA(2).fit_transform(VALUES), atol=1e-12)


def test_a_workbook_that_understates_its_size():
    pytest.importorskip("openpyxl")
    FRAME.to_excel("right.xlsx")
    with zipfile.ZipFile("right.xlsx") as right, zipfile.ZipFile("wrong.xlsx", "w") as wrong:
        for name in right.namelist():
            wrong.writestr(name, right.read(name).replace(b'ref="A1:D41"', b'ref="A1:B9"'))
        assert b'ref="A1:B9"' in wrong.read("xl/worksheets/sheet1.xml")
    check(sp.open("wrong.xlsx"))


def test_a_folder_prefers_plain_tables(tmp_path):
    pytest.importorskip("openpyxl")
    FRAME[:9].to_excel("a.xlsx"), write(tmp_path / "~$a.xlsx", "Excel's lock")
    check(sp.open(tmp_path), FRAME[:9])
    FRAME.to_csv("a.csv"), FRAME.to_csv("a.csv.gz")
    check(sp.open(tmp_path))
