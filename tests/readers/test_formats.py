"""A file format is one function and one line in the table of formats."""

from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import streampca as sp
from streampca.readers import contiguous
from streampca.readers.formats import FORMATS, FileFormat
from streampca.readers.variables import DictGroup, StoredVariable

SIGNATURE = b"TRIPLES\x00\x00\x01"


class Triples(StoredVariable):
    """Rows of three int16 values, in hundredths, after the signature."""

    def __init__(self, file):
        self.file, self.what, self.dims, self.attrs = file, file.name, ("step", "x"), {"scale_factor": 0.01}
        self.shape, self.dtype = ((file.size - len(SIGNATURE)) // 6, 3), np.dtype("<i2")

    def raw(self):
        return contiguous.ContiguousArray(self.file, len(SIGNATURE), self.shape, self.dtype, (6, 2))


@contextmanager
def open_triples(file, group):
    yield DictGroup({"height": Triples(file)})


def test_a_new_format_is_found_decoded_and_concatenated(tmp_path, monkeypatch):
    monkeypatch.setattr(contiguous, "open_triples", open_triples, raising=False)
    monkeypatch.setitem(FORMATS, "triples", FileFormat("contiguous.open_triples", ".tri", SIGNATURE))
    stored = np.arange(24, dtype="<i2").reshape(8, 3)
    (tmp_path / "9.tri").write_bytes(SIGNATURE + stored[:5].tobytes())
    (tmp_path / "10").write_bytes(SIGNATURE + stored[5:].tobytes())
    assert_array_equal(sp.open(tmp_path)["height"], stored * 0.01)


@pytest.mark.parametrize("name", FORMATS)
def test_every_reader_in_the_table_exists(name):
    assert callable(FORMATS[name].load_reader())
