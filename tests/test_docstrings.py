"""The examples in docstrings run, and the public docstrings are complete.

`numpydoc lint`, which `make lint` runs, checks the form of every docstring.
"""

import doctest
import inspect
import re
from dataclasses import fields, is_dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path

import pytest
from matplotlib import pyplot
from numpydoc.docscrape import NumpyDocString
from numpydoc.validate import validate

import streampca as sp

ROOT = Path(__file__).parents[1]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path.read_text("utf-8")
    for path in sorted((ROOT / "streampca").rglob("*.py"))
}
# numpydoc's codes for: a docstring with a summary; exactly the signature's parameters, each with a type and
# a description; and a Returns or Yields section where there is a result.
HAS_SUMMARY = {"GL08", "SS01"}
HAS_PARAMETERS = {"PR01", "PR02", "PR03", "PR04", "PR07", "PR10"}
HAS_RESULT = {"RT01", "RT03", "YD01"}
HAS_EXAMPLE = {"EX01"}


def public_api():
    """Yield the full name of each public object, and the checks that apply to it."""
    for module in (sp, sp.plot):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.ismodule(value):
                continue
            if not inspect.isclass(value):
                yield path, HAS_SUMMARY | HAS_PARAMETERS | HAS_RESULT | HAS_EXAMPLE
            elif issubclass(value, Exception):
                yield path, HAS_SUMMARY | HAS_EXAMPLE
            else:
                yield path, HAS_SUMMARY | HAS_EXAMPLE | (set() if lists_its_fields(value) else HAS_PARAMETERS)
                yield from public_members(value, path)


def documented_attributes(cls):
    entries = NumpyDocString(inspect.getdoc(cls) or "")["Attributes"]
    return {name for entry in entries if entry.type for name in entry.name.split(", ")}


def lists_its_fields(cls):
    """Whether this is a dataclass that describes its fields as attributes, in place of parameters."""
    return is_dataclass(cls) and {field.name for field in fields(cls)} <= documented_attributes(cls)


def public_members(cls, path):
    for name, member in inspect.getmembers(cls):
        if name.startswith("_"):
            continue
        if isinstance(member, property | cached_property):
            # As in scikit-learn, the class's Attributes section may describe it instead.
            if name not in documented_attributes(cls):
                yield f"{path}.{name}", HAS_SUMMARY
        elif inspect.isroutine(member):
            yield f"{path}.{name}", HAS_SUMMARY | HAS_PARAMETERS | HAS_RESULT


PUBLIC = dict(public_api())


@pytest.mark.parametrize("name", PUBLIC)
def test_public_docstrings_are_complete(name):
    assert [message for code, message in validate(name)["errors"] if code in PUBLIC[name]] == []


def test_no_docstring_has_google_style_sections():
    """numpydoc takes these for ordinary text."""
    heading = re.compile(r'^\s*(""")?(Args|Arguments|Attributes|Returns|Yields|Raises|Examples?):$', re.M)
    assert [name for name, source in SOURCES.items() if heading.search(source)] == []


@pytest.mark.parametrize("name", [name for name, source in SOURCES.items() if ">>> " in source])
def test_examples_in_docstrings(name, tmp_path, monkeypatch):
    """Each docstring starts with no names defined, in an empty folder."""
    pyplot.switch_backend("agg")
    runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE)
    report = []
    for example in doctest.DocTestFinder().find(import_module(name), globs={}):
        if example.examples:
            (tmp_path / example.name).mkdir()
            monkeypatch.chdir(tmp_path / example.name)
            runner.run(example, out=report.append)
            pyplot.close("all")
    assert runner.tries, "doctest found none of this module's examples"
    if runner.failures:
        pytest.fail("".join(report), pytrace=False)
