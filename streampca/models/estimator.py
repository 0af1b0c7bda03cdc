"""scikit-learn's estimator protocol, without depending on scikit-learn."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Hashable
from functools import cache
from typing import Any, Self, cast

from streampca.errors import InputError


@cache
def defaults(kind: Any) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(kind).parameters.items()}


def _shown(value: Any) -> str:
    return f"<{type(value).__name__}>" if getattr(value, "ndim", 0) or hasattr(value, "keys") else repr(value)


class Estimator:
    """Options are stored as they are given, and checked when the model is fitted."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {name: getattr(self, name) for name in defaults(cast(Hashable, type(self)))}

    def set_params(self, **params: Any) -> Self:
        for name, value in params.items():
            if name not in (known := defaults(cast(Hashable, type(self)))):
                raise InputError(
                    f"Invalid parameter {name!r} for {type(self).__name__}: it has {', '.join(known)}"
                )
            setattr(self, name, value)
        return self

    def set_output(self, *, transform: str | None = None) -> Self:
        """With "pandas", arrays and DataFrames give DataFrames, named by `get_feature_names_out`."""
        if transform not in (None, "default", "pandas"):
            raise InputError(f"transform={transform!r} is not valid: give 'default' or 'pandas'")
        if transform is not None:
            self._sklearn_output_config = {"transform": transform}  # `clone` copies it by this name
        return self

    @property
    def _wants_frames(self) -> bool:
        if own := getattr(self, "_sklearn_output_config", None):
            return bool(own["transform"] == "pandas")
        config: dict[str, Any] = getattr(sys.modules.get("sklearn"), "get_config", dict)()
        return bool(config.get("transform_output") == "pandas")

    def __repr__(self) -> str:
        usual = defaults(cast(Hashable, type(self)))
        changed = [
            f"{name}={_shown(value)}"
            for name, value in self.get_params().items()
            if _shown(value) != repr(usual[name])
        ]
        return f"{type(self).__name__}({', '.join(changed)})"

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags, TransformerTags

        return Tags(
            estimator_type=None,
            target_tags=TargetTags(required=False),
            transformer_tags=TransformerTags(preserves_dtype=["float64", "float32"]),
            input_tags=InputTags(sparse=True, allow_nan=getattr(self, "missing", "raise") != "raise"),
        )
