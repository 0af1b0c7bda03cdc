"""`streampca fit --method`: the models, and the flags that only some of them take."""

import inspect
from typing import Any

import click

import streampca as sp
from streampca.cli import options

MODELS = {
    "pca": "PCA",
    "probabilistic": "ProbabilisticPCA",
    "sparse": "SparsePCA",
    "kernel": "KernelPCA",
    "robust": "RobustPCA",
}


def _numbers(ctx: click.Context, param: click.Parameter, text: str | None) -> Any:
    """One number for all the modes, or one for each."""
    if text is None:
        return None
    numbers = [options.number_or_word(word) for word in text.split(",")]
    if any(isinstance(number, str) for number in numbers):
        raise click.BadParameter("give a number, or numbers joined by commas.")
    return numbers if len(numbers) > 1 else numbers[0]


flags = options.together(
    click.option(
        "--method", type=click.Choice(list(MODELS)), default="pca", help="The model. [default: pca]"
    ),
    click.option(
        "--prior/--no-prior",
        default=None,
        help="probabilistic: a prior on the loadings, for gaps. [default: yes]",
    ),
    click.option(
        "--algorithm",
        type=click.Choice(["auto", "em"]),
        help="probabilistic: em iterates on complete data too.",
    ),
    click.option(
        "--penalty",
        metavar="X[,X...]",
        callback=_numbers,
        help="sparse: the lasso's weight, for all modes or each. robust: the weight of the sparse part.",
    ),
    click.option(
        "--n-nonzero",
        metavar="N[,N...]",
        callback=_numbers,
        help="sparse: the loadings of all modes, or of each.",
    ),
    click.option(
        "--ridge", type=float, help="sparse: inf is soft thresholding. [default: 1e-6; inf if wide]"
    ),
    click.option("--kernel", metavar="NAME", help="kernel: linear, rbf, poly or cosine. [default: rbf]"),
    click.option("--gamma", type=float, help="kernel: its scale. [default: from the median distance]"),
    click.option("--degree", type=int, help="kernel: the polynomial's degree. [default: 3]"),
    click.option("--coef0", type=float, help="kernel: the polynomial's constant. [default: 1]"),
    click.option("--n-landmarks", type=int, metavar="N", help="kernel: the samples that approximate it."),
    click.option(
        "--max-iter", type=int, metavar="N", help="probabilistic, sparse, robust: the most iterations."
    ),
)


def build(method: str, settings: dict[str, Any], *, checkpoint: bool, dry_run: bool) -> Any:
    """The unfitted model. Its signatures say which flags it takes."""
    kind, settings = getattr(sp, MODELS[method]), options.given(settings)
    lacking = settings.keys() - inspect.signature(kind).parameters.keys()
    if checkpoint and "checkpoint" not in inspect.signature(kind.fit).parameters:
        lacking.add("checkpoint")
    if dry_run and not hasattr(kind, "plan"):
        lacking.add("dry_run")
    if lacking:
        names = ", ".join(f"--{name.replace('_', '-')}" for name in sorted(lacking))
        raise click.UsageError(f"--method {method} does not take {names}.")
    return kind(**settings)
