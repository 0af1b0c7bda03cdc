"""Reading the files of release 0.1.0 (format version 1), by turning their tree into that of format 2.

Version 1 stored classes and attributes under the names that the code had then. Only this module knows those.
"""

from __future__ import annotations

import base64
import hashlib
import json
import os
import zlib
from collections.abc import Callable, Mapping
from functools import cache
from math import prod
from typing import Any

import numpy as np
import xarray as xr

from streampca.errors import InputError
from streampca.layout import feature_weights
from streampca.layout.storage import columns_of, result_names
from streampca.locations import digest
from streampca.model_file.records import CompressedIntegers, Node, Schema, UnknownName, decode_page
from streampca.readers import read
from streampca.typing import Array

_CONTENTS, _LAYOUT, _EXACT = "streampca_contents", "streampca_layout", "streampca_exact_"
_MERGED, _DROPPED = "<merged>", "<dropped>"
_LONGEST_LABEL_BYTES = 1 << 20

# For each class, its record, and the fields whose names differ. A _MERGED field gives up its own fields.
# fmt: off
_NAMES: dict[str, tuple[str, dict[str, str]]] = {
    "contents": ("model", {
        "_result": "result", "_stream": "accumulator", "_record": "manifest", "_notes": "notes",
        "_fixed": "fixed_options", "_derivation": "derivation", "_sample": "principal",
        "_rotation": "rotation", "_steps": "n_iterations", "_generative": "latent_model",
        "_expansion": "kernel_expansion",
    }),
    "Fitted": ("result", {"inputs": _MERGED, "preprocessor": "preprocessing"}),
    "Inputs": ("", {
        "clock": "time_settings", "variables": "selected_variables", "reader": "reader_options",
        "fingerprint": "trend_samples",
    }),
    "Clock": ("time_settings", {
        "purpose": "needed_by", "zone": "time_zone", "valid": "valid_time", "position": "position_in_bounds",
        "step": "step_seconds", "unbounded": "lost_bounds",
    }),
    "Fingerprint": ("trend_samples", {"count": "n_samples", "origin": "source_digest"}),
    "Preprocessor": ("preprocessing", {
        "columns": "unmasked_features", "origin": "shift", "weights": "feature_weights",
    }),
    "Design": ("design", {
        "center": "intercept", "degree": "trend_degree", "origin": "time_origin", "unit": "time_scale",
    }),
    "Eigensystem": ("eigensystem", {
        "values": "eigenvalues", "errors": "relative_errors", "vectors": "eigenvectors",
        "tail_sum": "remaining_sum", "tail_squares": "remaining_squares",
    }),
    "Report": ("report", {}),
    "KernelReport": ("kernel_report", {"landmarks": "n_landmarks"}),
    "RobustReport": ("robust_report", {"iterations": "n_iterations", "residual": "primal_residual"}),
    "Generative": ("latent_model", {"latent": _MERGED, "history": "objective"}),
    "Latent": ("", {"noise": "noise_variance", "moments": "loading_moments"}),
    "Expansion": ("kernel_expansion", {"kernel": _MERGED, "terms": "landmark_terms"}),
    "Kernel": ("", {"name": "kernel"}),
    "Stream": ("stream", {
        "problem": "settings", "summary": "statistics", "offered": "n_offered", "now": "latest",
        "columns": "unmasked_features", "buffer": _DROPPED, "buffered": _DROPPED,
    }),
    "Window": ("window", {
        "problem": "settings", "offered": "n_offered", "now": "latest", "columns": "unmasked_features",
        "pieces": "blocks", "held": "n_rows", "held_after_trim": _DROPPED,
    }),
    "Samples": ("sample_details", {}),
    "Problem": ("settings", {"scaling": _MERGED}),
    "Scaling": ("", {"weights": "feature_weights", "ends": "variable_ends", "epsilons": "variable_epsilons"}),
    "Summary": ("sufficient_statistics", {
        "columns": "unmasked_features", "counts": _MERGED, "regression": _MERGED,
        "squares": "residual_squares", "residuals": "scatter", "taken": _DROPPED,
    }),
    "Counts": ("", {"rows": "n_samples", "weight": "sum_of_weights", "decayed": "sum_of_decayed_weights"}),
    "Regression": ("", {
        "origin": "shift", "design": "design_factor", "data": "projected_data", "centred": "trend_design",
    }),
    "Covariance": ("scatter_matrix", {
        "total": "lower_triangle", "single": "float32_diagonal", "drift": "float32_error",
        "partial": _DROPPED, "partial_rows": _DROPPED,  # empty, as a state was solved before it was saved
    }),
    "Triangle": ("r_factor", {
        "factor": "upper_triangle", "rounding": "relative_error", "hard": "ill_conditioned",
        "floor": "absolute_error",
    }),
    "LowRank": ("low_rank_factor", {"parts": "blocks"}),  # see `_low_rank_factor`
    "Record": ("manifest", {}),
    "Piece": ("inherited_file", {}),
    "Group": ("", {}),
    "Keys": ("", {}),
}
# fmt: on

# Fields that the release lacked, with the values that keep its behaviour.
_ADDED: dict[str, dict[str, Any]] = {
    # Time labels are taken as they stand, whatever their bounds and leads.
    "time_settings": {
        "units": "",  # which the earliest files lack too
        "valid_time": False,
        "converted": False,
        "position_in_bounds": None,
        "step_seconds": 0.0,
        "lost_bounds": False,
    },
    **{
        name: {"added_samples": 0, "revised_samples": 0, "last_update": ""}
        for name in ("report", "kernel_report", "robust_report")
    },
    "result": {"trend_samples": None},  # a trend with no times places any samples
    "preprocessing": {"feature_weights": None},  # see `_weigh_constant_features`
    "sufficient_statistics": {"trend_design": None},  # see `_stream`
}


def _stream(fields: dict[str, Any]) -> None:
    """Give the statistics the settings' time origin and scale, as version 1 had none for them alone."""
    design, statistics = fields["settings"].fields["design"], fields["statistics"]
    if statistics is not None and design.fields["trend_degree"]:
        statistics.fields["trend_design"] = statistics.fields["trend_design"] or design


def _keys(keys: Node) -> Array:
    """Decode a set of integers, which version 1 stored as one compressed page in base64."""
    packed = base64.b64decode(keys.fields["text"])
    return decode_page(np.frombuffer(packed, np.uint8)) if packed else np.empty(0, np.int64)


def _integers(values: Array) -> Node:
    return Node("integers", {"pages": CompressedIntegers.of(values).pages, "count": len(values)})


def _inherited_file(fields: dict[str, Any]) -> None:
    """Replace a file's path, size and time by digests."""
    old = dict(fields)
    fields.clear()
    fields |= {
        "path": digest(old["path"]),
        "name": digest(os.path.basename(old["path"])),
        "stamp": digest(old["size"], old["stamp"]),
        "excerpt": old["glimpse"],
        "n_samples": old["keys"].fields["count"],
        "rows": _integers(_keys(old["keys"]) - old["first"]) if old["first"] else None,
    }


def _state(model: dict[str, Any]) -> Node | None:
    """Move what updates need from the root into a record, with all the samples as inherited ones."""
    accumulator, record, notes, fixed = (
        model.pop(name, None) for name in ("accumulator", "manifest", "notes", "fixed_options")
    )
    if accumulator is None:
        return None
    old = record.fields
    variables = model["result"].fields["layout"].fields["variables"]
    inherited = {
        "calendar": old["calendar"],
        "times": _integers(_keys(old["times"])),
        "files": old["pieces"],
        "other_paths": [digest(path) for path in old["paths"]],
    }
    manifest = {
        "n_features": sum(prod(variable.fields["shape"]) for variable in variables),
        "origins": old["origins"],
        "segments": [],
        "files": {},
        "feature_orders": [],
        "inherited": Node("inherited_samples", inherited),
    }
    state = {
        "accumulator": accumulator,
        "manifest": Node("manifest", manifest),
        "fixed_options": fixed,
        "notes": notes or {},
        "n_recounted": old["recounted"],
        "weighted": old["weighted"],
        "revisions": [],
    }
    return Node("state", state)


def _dominating_sketch(rows: Array, leak: Array) -> Array:
    """A sketch of a matrix that is at least the discarded part, whose norm is taken as 1.

    `leak` bounds that part along the directions of the scaled `rows`. Twice that, and twice the norm in all
    other directions, bound it everywhere.
    """
    squares = np.vecdot(rows, rows)
    count = int(np.cumprod(squares > 1e-4 * squares.max()).sum())  # weaker rows had no reliable direction
    basis, r_factor = np.linalg.qr(rows[:count].T)
    basis *= np.sign(r_factor.diagonal())
    values, vectors = np.linalg.eigh(leak[:count, :count])
    root = (vectors * np.sqrt(np.maximum(values, 0) + 1e-6)) @ vectors.T  # with float32's share
    sketch = np.random.default_rng(zlib.crc32(rows[0].tobytes())).standard_normal((32, rows.shape[1]))
    sketch += sketch @ basis @ (root - np.eye(count)) @ basis.T
    return np.multiply(sketch, np.sqrt(2), dtype=np.float32)


def _low_rank_factor(fields: dict[str, Any]) -> None:
    """Make a record of the discarded part. It had no sketch, but perhaps a bound along the first rows."""
    multiplier, norm, leak = (fields.pop(name, None) for name in ("multiplier", "lost", "leak"))
    part = {"multiplier": multiplier, "norm": norm}
    part |= {"sum": fields.pop("lost_sum"), "squares": fields.pop("lost_squares")}
    if norm and leak is not None:
        rows = np.concatenate(fields["blocks"])[: len(leak)] * multiplier
        part["sketch"] = _dominating_sketch(rows, leak / norm)
    fields["discarded"] = None if multiplier is None else Node("discarded_part", part)
    fields["rounding"] = 2 * float(np.finfo(np.float32).eps) * fields.pop("rounded")


# The records that need more than new names. Each function changes the fields in place, innermost first.
_CHANGES: dict[str, Callable[[dict[str, Any]], None]] = {
    "stream": _stream,
    "low_rank_factor": _low_rank_factor,
    "inherited_file": _inherited_file,
}


def _record(tag: str, members: Mapping[str, Any]) -> Node:
    """Migrate one object of the class `tag`, whose members have been migrated already."""
    if tag not in _NAMES:
        raise UnknownName(f"the record {tag!r}")
    name, renamed = _NAMES[tag]
    fields = dict(_ADDED.get(name, {}))
    for old, value in members.items():
        if (new := renamed.get(old, old)) == _MERGED:
            fields |= value.fields
        elif new != _DROPPED:
            fields[new] = value
    if name in _CHANGES:
        _CHANGES[name](fields)
    return Node(name, fields)


def _coordinate(dataset: xr.Dataset, entry: list[Any]) -> Node:
    """Migrate one coordinate, whose values were in a variable of the file."""
    name, key, dims, dtype, attrs, levels = entry
    string_dtype = dtype.startswith("StringDType")
    fields = {"name": name, "dims": dims, "levels": levels, "string_dtype": string_dtype, "attributes": attrs}
    if levels:
        return Node("coordinate", fields | {"shape": []})
    exact = _EXACT + key in dataset.variables
    stored = dataset.variables[_EXACT + key if exact else key].values
    tagged = exact and stored.dtype.kind != "i"  # as labels still are, but each as JSON text of its own
    values: Any
    if string_dtype or dtype == "object":
        values = [json.loads(text) if tagged else text for text in stored.ravel().tolist()]
    elif tagged:
        items = [json.loads(text) for text in stored.flat]
        items = [bytes.fromhex(item[1]) if isinstance(item, list) else item for item in items]
        values = _with_dtype(np.array(items, object).reshape(stored.shape), dtype)
    else:
        values = _with_dtype(stored.astype(object) if stored.dtype.kind == "T" else stored, dtype)
    return Node("coordinate", fields | {"shape": stored.shape, "values": values})


def _with_dtype(labels: Array, dtype: str) -> Array:
    if np.dtype(dtype).itemsize > _LONGEST_LABEL_BYTES:
        raise ValueError(f"it declares labels of the dtype {dtype}")
    return labels.astype(dtype)


def _layout(dataset: xr.Dataset) -> Node:
    stored = json.loads(dataset.attrs[_LAYOUT])
    variables = [
        Node("variable", dict(zip(("name", "dims", "shape", "attributes"), grid, strict=True)))
        for grid in stored["grids"]
    ]
    fields = {
        "variables": variables,
        "coordinates": [_coordinate(dataset, entry) for entry in stored["labels"]],
    }
    fields |= {name: stored[name] for name in ("sample_dims", "labelled")}
    return Node("layout", fields | {"input_kind": stored["kind"]})


def _weigh_constant_features(model: dict[str, Any], schema: Schema) -> None:
    """Recover the weights of constant features from the state or the options: `standardize` zeroed them."""
    result, option = model["result"].fields, model["options"].get("weights")
    pre = result["preprocessing"].fields
    if (
        not model["options"].get("standardize")
        or pre["multiplier"].all()
        or pre["feature_weights"] is not None
    ):
        return
    stream = model.get("accumulator")
    weights = stream.fields["settings"].fields["feature_weights"] if stream else option
    if isinstance(weights, str):
        layout = schema.decode(result["layout"])
        try:
            grid = read(layout.unflatten(np.zeros((1, layout.n_features)), {"mode": [1]}), dim="mode")
            weights = feature_weights(weights, grid)
        except InputError:  # they came from more than the model kept: such features stay out, as they did
            return
    columns = pre["unmasked_features"]
    pre["feature_weights"] = np.ones(len(columns)) if weights is None else weights[columns]


def migrate(dataset: xr.Dataset, schema: Schema) -> Node:
    """Build the format-2 tree of a version-1 file that xarray has loaded."""
    description, layout = json.loads(dataset.attrs[_CONTENTS]), _layout(dataset)

    @cache
    def eigenvectors() -> Array:
        names = result_names(
            "components", [variable.fields["name"] for variable in layout.fields["variables"]]
        )
        return columns_of([dataset.variables[name].values for name in names], convert(description["columns"]))

    def convert(value: Any) -> Any:
        if isinstance(value, list):
            return [convert(item) for item in value]
        if not isinstance(value, dict):
            return value
        ((tag, content),) = value.items()
        match tag:
            case "outside":
                return layout if content == "layout" else eigenvectors()
            case "float":
                return float(content)
            case "empty":
                return np.empty(0, content[1]).reshape(content[0])
            case "array":
                return dataset.variables[content].values
            case "tuple":
                return tuple(convert(content))
        members = {name: convert(item) for name, item in content.items()}
        return members if tag == "dict" else _record(tag, members)

    model: Node = convert({"contents": description["contents"]})
    model.fields |= {
        "estimator": dataset.attrs["streampca_model"],
        "options": convert(description["options"]),
    }
    _weigh_constant_features(model.fields, schema)
    options = model.fields["options"]
    weights = options.get("weights")
    model.fields["result"].fields |= {
        "standardize": options.get("standardize", False),
        "weighting": "" if weights is None else weights if isinstance(weights, str) else "given",
    }
    model.fields["state"] = _state(model.fields)
    return model


def checksum(attrs: Mapping[Any, Any]) -> str:
    """A digest of a version-1 file's contents, in place of the checksum attribute that format 2 has."""
    return hashlib.sha256(str(attrs.get(_CONTENTS)).encode()).hexdigest()
