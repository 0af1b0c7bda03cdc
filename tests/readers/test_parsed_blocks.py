"""A large text file is parsed once, and gives the values that parsing it again does."""

import pickle

import numpy as np
import pandas as pd
import pytest

import streampca as sp
from streampca.errors import InputError
from streampca.readers import csv, parsed_blocks, scratch


@pytest.fixture
def table(tmp_path, monkeypatch):
    """A file of many blocks, with an empty row and a column that starts late, and its values."""
    monkeypatch.setattr(csv, "BLOCK_BYTES", 400)
    monkeypatch.setattr(parsed_blocks, "free_scratch", lambda: 1e9)
    values = np.random.default_rng(0).integers(-999, 999, (300, 4)) / 8
    values[:100, 1] = values[150] = np.nan
    pd.DataFrame(values, columns=list("abcd")).to_csv(path := tmp_path / "t.csv", index=False)
    return path, values


def count_parses(monkeypatch):
    calls, parse = [], csv._parse
    monkeypatch.setattr(csv, "_parse", lambda *arguments: calls.append(1) or parse(*arguments))
    return calls


def values_of(opened):
    return next(iter(opened.values())).values


def test_only_a_block_with_an_empty_row_is_parsed_again(table, monkeypatch):
    opened, calls = sp.open(table[0]), count_parses(monkeypatch)
    np.testing.assert_array_equal(values_of(opened), table[1])
    assert len(calls) == 1


def test_a_copy_for_another_process_parses_the_file(table, monkeypatch):
    opened, calls = pickle.loads(pickle.dumps(sp.open(table[0]))), count_parses(monkeypatch)
    np.testing.assert_array_equal(values_of(opened), table[1])
    assert len(calls) > 10


def test_a_disk_that_fills_up_only_costs_time(table, monkeypatch):
    write = scratch.ScratchVector.write

    def fill_up(vector, start, values):
        if vector.offset > 2000:
            raise InputError("no room")
        write(vector, start, values)

    monkeypatch.setattr(scratch.ScratchVector, "write", fill_up)
    np.testing.assert_array_equal(values_of(sp.open(table[0])), table[1])
