"""The schema covers every stored class, and docs/model-file.md states it.

Run this module to copy the schema into that page.
"""

from pathlib import Path
from types import NoneType
from typing import Any, TypeVar

import numpy as np
import pytest
from typing_extensions import TypeAliasType

from streampca.model_file.records import Schema, alternatives, attributes_of
from streampca.models.registry import ESTIMATORS, FULL_SCHEMA, ROOT_FIELDS
from streampca.models.result import FitResult
from streampca.models.schema import SCHEMA

PAGE = Path(__file__).parents[2] / "docs" / "model-file.md"
MARK = "<!-- From here on, tests/models/test_schema.py writes this page. -->\n"
WORDS = {NoneType: "null", bool: "bool", int: "int", float: "float", str: "text", np.ndarray: "array"}


def spelled(annotation):
    def one(kind, arguments):
        if kind in FULL_SCHEMA.by_class:
            names = [
                record.name for stored, record in FULL_SCHEMA.by_class.items() if issubclass(stored, kind)
            ]
            return " or ".join(f"[{name}](#{name})" for name in names)
        if kind is dict:
            return f"map of {spelled(arguments[1])}"
        if kind is tuple and arguments[-1] is not ...:
            return f"({', '.join(map(spelled, arguments))})"
        if kind in (list, tuple):
            return f"list of {spelled(arguments[0])}"
        return "any" if kind is Any else WORDS[kind]

    return " or ".join(one(*each) for each in alternatives(annotation))


def section(name, meaning, fields):
    rows = "".join(f"| `{each.name}` | {spelled(each.type)} | {each.meaning} |\n" for each in fields)
    return f"\n### {name}\n\n{meaning}\n\n| Field | Type | Holds |\n|---|---|---|\n{rows}"


def tables():
    records = (section(each.name, each.meaning, each.fields) for each in FULL_SCHEMA.by_name.values())
    return section("model", "The root of the tree.", ROOT_FIELDS) + "".join(records)


@pytest.mark.parametrize("record", FULL_SCHEMA.by_name.values(), ids=FULL_SCHEMA.by_name)
def test_every_attribute_of_a_stored_class_is_stored_once_or_declared_transient(record):
    attributes = [name for name in attributes_of(record.kind) if name not in record.parts]
    attributes += [f"{part}.{name}" for part, kind in record.parts.items() for name in attributes_of(kind)]
    assert sorted([*(each.path for each in record.fields), *record.transient]) == sorted(attributes)
    assert len({each.name for each in record.fields}) == len(record.fields)


def test_the_page_states_the_schema():
    stated, wanted = (
        sorted(text.split("\n### ")) for text in (PAGE.read_text().partition(MARK)[2], tables())
    )
    assert stated == wanted, f"run python {__file__}"


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_model_stores_all_that_its_result_adds(estimator):
    added = set(attributes_of(estimator._format.result_type)) - set(attributes_of(FitResult))
    assert {field.path for field in estimator._format.fields} == added


def test_no_two_models_use_one_name():
    assert len({field.name for field in ROOT_FIELDS}) == len(ROOT_FIELDS)
    assert len({field.path for field in ROOT_FIELDS}) == len(ROOT_FIELDS)
    own = {id(record) for estimator in ESTIMATORS for record in estimator._format.records}
    assert len(FULL_SCHEMA.by_name) == len(SCHEMA.by_name) + len(own)


def test_an_array_s_type_may_be_an_alias():
    """From NumPy 2.5, which needs Python 3.12, `NDArray` is made by a `type` statement."""
    scalar = TypeVar("scalar")
    alias = TypeAliasType("NDArray", np.ndarray[Any, np.dtype[scalar]], type_params=(scalar,))
    values, schema = np.arange(3), Schema([])
    assert schema.decode(schema.encode(values, alias[Any] | None), alias[Any]) is values
    with pytest.raises(TypeError, match="a str is not a"):
        schema.encode("text", alias[Any])


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + tables())
