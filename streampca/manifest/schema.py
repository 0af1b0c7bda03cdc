"""The manifest's records in the model file. `streampca.models.schema` has the rules for changing them."""

from __future__ import annotations

import numpy as np

from streampca.manifest.inherited import InheritedFile, InheritedSamples
from streampca.manifest.keys import TimeScale
from streampca.manifest.manifest import FileEntry, Link, Manifest, Segment, StepTimes
from streampca.model_file.records import CompressedIntegers, Record, RecordField
from streampca.typing import Array


def _narrowed(counts: Array | None) -> Array | None:
    """Store counts in the smallest dtype that holds them."""
    return None if counts is None else counts.astype(np.min_scalar_type(counts.max()))


def _widened(counts: Array | None) -> Array | None:
    return None if counts is None else counts.astype(np.int64)


# fmt: off
MANIFEST_RECORDS = [
    Record("manifest", Manifest, "The absorbed samples, by time and [fingerprint](#fingerprints).", [
        RecordField("n_features", int, "P."),
        RecordField("origins", list[str], "A random token for each fit that the model descends from."),
        RecordField("segments", list[Segment], "Each sample is in one."),
        RecordField("files", dict[str, FileEntry], "By a digest of the path."),
        RecordField("feature_orders", list[Array],
                    "(P,) each feature's place in a model that was merged in."),
        RecordField("inherited", InheritedSamples | None, "The samples of a version-1 model."),
        RecordField("latest", float | None, "The newest time, in seconds since 1970 or as a plain number."),
    ], transient=("pending",), flush=Manifest.flush),
    Record("segment", Segment, "Consecutive steps of s series, in b blocks of steps.", [
        RecordField("series", Array, "(s,) a hash of each one's labels; 0 for none."),
        RecordField("times", StepTimes | None, "Of the steps."),
        RecordField("value_type", str, "float64, float32 or packed: what the fingerprints were taken of."),
        RecordField("sums", Array, "(b, s) of the fingerprints, each times its position's weight."),
        RecordField("block_edges", Array | None, "(b + 1,) null where each step is a block.", "edges",
                    _narrowed, _widened),
        RecordField("first_fingerprints", Array | None, "(b,) of each block, in the first series."),
        RecordField("holes", CompressedIntegers, "`step * s + series` of the samples that were left out."),
        RecordField("feature_order", int, "Of the manifest's, counting from 1; 0 for the model's own."),
    ]),
    Record("step_times", StepTimes, "Times, as whole ticks.", [
        RecordField("calendar", str,
                    "Of dates, which count seconds since 1970; else empty.", "scale.calendar"),
        RecordField("exponent", int, "A tick is ten to this power.", "scale.exponent"),
        RecordField("precision", float, "The rounding of the times as they were stored.", "scale.precision"),
        RecordField("tagged", bool, "Whether each tick has the hash of its series added.", "scale.tagged"),
        RecordField("ticks", CompressedIntegers, "One for each step."),
        RecordField("least", int, "Of the ticks."),
        RecordField("greatest", int, "Of the ticks."),
        RecordField("least_interval", float, "Between two of the times; 0 where some repeat.", "interval"),
    ], parts={"scale": TimeScale}),
    Record("integers", CompressedIntegers, "A compressed sequence of int64, in pages of 2**18.", [
        RecordField("pages", tuple[Array, ...],
                    "zlib of the differences of its runs, and then their lengths."),
        RecordField("count", int, "In all the pages."),
    ]),
    Record("file_entry", FileEntry, "A file or store as it was last read, so that it need not be again.", [
        RecordField("stamp", str, "A digest of its sizes and times; empty where it must be read again.",
                    "signature"),
        RecordField("n_samples", int, "In it."),
        RecordField("n_known", int, "That were absorbed from it, or found in it."),
        RecordField("n_waiting", int, "That were unwritten."),
        RecordField("links", tuple[Link, ...], "The absorbed samples that it held."),
        RecordField("settled_steps", int,
                    "Of a store: those absorbed that fill whole chunks.", "prefix_length"),
        RecordField("settled_stamp", str, "Of those chunks.", "prefix_signature"),
    ]),
    Record("link", Link, "Steps of a segment that a file holds.", [
        RecordField("segment", int, "Its number."),
        RecordField("offset", int, "The file's step, less the position in the segment."),
        RecordField("start", int, "The first position."),
        RecordField("stop", int, "The position after the last."),
    ]),
    Record("inherited_samples", InheritedSamples,
           "What version 1 knew of its samples. It took no fingerprints.", [
        RecordField("calendar", str | None, "Empty for plain numbers; null where no sample had a time."),
        RecordField("times", CompressedIntegers,
                    "Ascending: microseconds, plus hashes for the series and for a repeat."),
        RecordField("files", tuple[InheritedFile, ...], "That were read by path."),
        RecordField("other_paths", tuple[str, ...], "Digests of those read through another library."),
    ]),
    Record("inherited_file", InheritedFile, "A file that version 1 read.", [
        RecordField("path", str, "A digest."),
        RecordField("name", str, "A digest of the path's last part."),
        RecordField("stamp", str, "A digest of its size and time.", "signature"),
        RecordField("excerpt", str, "A digest of some of its bytes, or empty."),
        RecordField("n_samples", int, "That were taken from it."),
        RecordField("rows", CompressedIntegers | None, "Which those were, where they had no times."),
    ]),
]
# fmt: on
