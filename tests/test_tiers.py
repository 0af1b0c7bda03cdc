"""The marks that decide what `make quick` runs."""

import re
from pathlib import Path

import pytest
import tiers

pytest_plugins = ["pytester"]

SAMPLE = """
import socket, subprocess, sys
import pytest

@pytest.fixture
def child():
    subprocess.run([sys.executable, "-c", ""])

def test_inferred(child): pass

def test_plain(): pass

def test_unmarked():
    socket.create_server(("127.0.0.1", 0)).close()
"""


@pytest.mark.external
def test_an_external_test_is_left_out_or_fails_for_want_of_its_mark(pytester):
    pytester.makepyfile(tiers=Path(tiers.__file__).read_text(), test_sample=SAMPLE)
    result = pytester.runpytest_subprocess("-p", "tiers", "-m", "not external")
    result.assert_outcomes(passed=1, failed=1, deselected=1)
    result.stdout.fnmatch_lines(["*socket.listen: mark it with*"])


def test_every_slow_test_that_is_listed_exists():
    paths = list(Path(__file__).parent.rglob("test_*.py"))
    tests = {name for path in paths for name in re.findall(r"^def (test_\w+)", path.read_text("utf-8"), re.M)}
    assert tiers.SLOW - tests - {path.name for path in paths} == set()
