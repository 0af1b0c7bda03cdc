"""What a model keeps so that it can take more samples."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from streampca.manifest import Manifest
from streampca.models.express import Express
from streampca.models.fitted import FitResult, InputSchema
from streampca.solvers import Stream, Window


@dataclass(eq=False)
class StreamState:
    """The sufficient statistics of a model's samples, and the manifest of which those are.

    The model's lock guards all of it.

    Attributes:
        fixed: the options that shaped the statistics, and so cannot change.
        notes: the readers' counts, summed over all batches.
        recounted: how many of the samples offered to the stream were offered again, or only as padding.
        weighted: whether `sample_weight` was ever given.
        revisions: of the model files that this state was read from or written to, the latest last.
        paths: where those files are.
        options: all the options as they stood when samples were last added, with which they are solved for.
        known_weights: the object that the stream's feature weights came from.
        oriented_by: the result whose signs the next one keeps.
        warned: whether the user has been told that the statistics are not exact.
    """

    stream: Stream | Window
    manifest: Manifest
    fixed: dict[str, Any]
    notes: dict[str, int] = field(default_factory=dict)
    recounted: int = 0
    weighted: bool = False
    revisions: list[str] = field(default_factory=list)
    inputs: InputSchema = field(default=None)  # type: ignore[assignment]  # a model file has it in its result
    paths: set[str] = field(default_factory=set)
    options: tuple[Any, ...] = ()
    known_weights: Any = None
    express: Express | None = None
    oriented_by: FitResult | None = None
    warned: bool = False

    @property
    def n_offered(self) -> int:
        """The samples that count or were skipped."""
        stream = self.stream
        return (stream.held if isinstance(stream, Window) else stream.offered) - self.recounted

    def add_notes(self, notes: Any) -> None:
        self.notes = self.notes | {name: self.notes.get(name, 0) + count for name, count in notes.items()}
