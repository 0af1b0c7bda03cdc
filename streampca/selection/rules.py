"""The rules by name."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from streampca.eigensystem import Eigensystem
from streampca.errors import InputError
from streampca.selection import likelihood, noise, scree
from streampca.selection.cross_validation import cross_validate
from streampca.sums import RunPass

_FROM_SPECTRUM: dict[str, Callable[..., int]] = {
    "cumulative": scree.cumulative,
    "kaiser": scree.kaiser,
    "elbow": scree.elbow,
    "broken_stick": scree.broken_stick,
    "parallel": noise.parallel,
    "aic": likelihood.aic,
    "bic": likelihood.bic,
    "minka": likelihood.minka,
    "mle": likelihood.minka,
    "marchenko_pastur": noise.marchenko_pastur,
}
NEED_DATA = ("cv",)
NEED_ALL_MODES = ("aic", "bic", "minka", "mle")
RULES = (*_FROM_SPECTRUM, *NEED_DATA)


def check_rule(name: str) -> None:
    if name not in RULES:
        raise InputError(f"unknown rule {name!r}: choose one of {', '.join(RULES)}")


def _check_options(name: str, rule: Callable[..., int], options: dict[str, Any]) -> None:
    accepted = rule.__kwdefaults__ or {}
    if unknown := options.keys() - accepted:
        raise InputError(
            f"the rule {name!r} has no option {min(unknown)!r}: it takes {', '.join(accepted) or 'none'}"
        )


def select(system: Eigensystem, rule: str, run: RunPass | None = None, /, **options: Any) -> int:
    """The number of modes that `rule` keeps, which is 0 where it finds only noise.

    `run` makes a pass over the samples, for the rules that need them.

    Raises:
        MoreModesNeeded: the answer depends on eigenvalues that `system` lacks.
    """
    check_rule(rule)
    function = _FROM_SPECTRUM.get(rule, cross_validate)
    _check_options(rule, function, options)
    if rule in NEED_DATA and run is None:
        raise InputError(f"the rule {rule!r} reads the samples again: call select({rule!r}, data)")
    arguments = (system, run) if rule in NEED_DATA else (system,)
    return function(*arguments, **options) if system.n_varying else 0
