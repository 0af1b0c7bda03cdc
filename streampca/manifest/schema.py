"""The manifest's records in the model file. `streampca.models.schema` has the rules for changing them."""

from __future__ import annotations

import numpy as np

from streampca.manifest.files import FileEntry, Link
from streampca.manifest.inherited import Inherited, InheritedFile
from streampca.manifest.keys import TimeScale
from streampca.manifest.manifest import Manifest
from streampca.manifest.segment import Segment, StepKeys
from streampca.model_file.records import Field, Record
from streampca.runs import Runs
from streampca.typing import Array


def _narrowed(counts: Array | None) -> Array | None:
    return None if counts is None else counts.astype(np.min_scalar_type(counts.max()))


def _widened(counts: Array | None) -> Array | None:
    return None if counts is None else counts.astype(np.int64)


# fmt: off
MANIFEST_RECORDS = [
    Record("manifest", Manifest, "The absorbed samples, by time and [fingerprint](#fingerprints).", [
        Field("n_features", int, "P."),
        Field("origins", list[str], "A random token for each fit that the model descends from."),
        Field("segments", list[Segment], "Each sample is in one."),
        Field("files", dict[str, FileEntry], "By a digest of the path."),
        Field("feature_orders", list[Array], "(P,) each feature's place in a model that was merged in."),
        Field("inherited", Inherited | None, "The samples of a version-1 model."),
        Field("latest", float | None, "The newest time, in seconds since 1970 or as a plain number."),
    ], transient=("pending",), flush=Manifest.flush),
    Record("segment", Segment, "Consecutive steps of s series, in b blocks of steps.", [
        Field("series", Array, "(s,) a hash of each one's labels; 0 for none."),
        Field("times", StepKeys | None, "Of the steps.", "keys"),
        Field("value_type", str, "float64, float32 or packed: what the fingerprints were taken of."),
        Field("sums", Array, "(b, s) of the fingerprints, each times its position's weight."),
        Field("block_edges", Array | None, "(b + 1,) null where each step is a block.", "edges",
              _narrowed, _widened),
        Field("first_fingerprints", Array | None, "(b,) of each block, in the first series.", "firsts"),
        Field("holes", Runs, "`step * s + series` of the samples that were left out."),
        Field("feature_order", int, "Of the manifest's, counting from 1; 0 for the model's own."),
    ]),
    Record("step_times", StepKeys, "Times, as whole ticks.", [
        Field("calendar", str, "Of dates, which count seconds since 1970; else empty.", "scale.calendar"),
        Field("exponent", int, "A tick is ten to this power.", "scale.exponent"),
        Field("precision", float, "The rounding of the times as they were stored.", "scale.precision"),
        Field("tagged", bool, "Whether each tick has the hash of its series added.", "scale.tagged"),
        Field("ticks", Runs, "One for each step."),
        Field("least", int, "Of the ticks.", "low"),
        Field("greatest", int, "Of the ticks.", "high"),
        Field("least_interval", float, "Between two of the times; 0 where some repeat.", "step"),
    ], parts={"scale": TimeScale}),
    Record("integers", Runs, "A compressed sequence of int64, in pages of 2**18.", [
        Field("pages", tuple[Array, ...], "zlib of the differences of its runs, and then their lengths."),
        Field("count", int, "In all the pages."),
    ]),
    Record("file_entry", FileEntry, "A file or store as it was last read, so that it need not be again.", [
        Field("stamp", str, "A digest of its sizes and times; empty where it must be read again."),
        Field("n_samples", int, "In it.", "length"),
        Field("n_known", int, "That were absorbed from it, or found in it.", "count"),
        Field("n_waiting", int, "That were unwritten.", "waiting"),
        Field("links", tuple[Link, ...], "The absorbed samples that it held."),
        Field("settled_steps", int, "Of a store: those absorbed that fill whole chunks.", "settled"),
        Field("settled_stamp", str, "Of those chunks."),
    ]),
    Record("link", Link, "Steps of a segment that a file holds.", [
        Field("segment", int, "Its number."),
        Field("offset", int, "The file's step, less the position in the segment."),
        Field("start", int, "The first position."),
        Field("stop", int, "The position after the last."),
    ]),
    Record("inherited_samples", Inherited, "What version 1 knew of its samples. It took no fingerprints.", [
        Field("calendar", str | None, "Empty for plain numbers; null where no sample had a time."),
        Field("times", Runs, "Ascending: microseconds, plus hashes for the series and for a repeat."),
        Field("files", tuple[InheritedFile, ...], "That were read by path."),
        Field("other_paths", tuple[str, ...], "Digests of those read through another library.", "paths"),
    ]),
    Record("inherited_file", InheritedFile, "A file that version 1 read.", [
        Field("path", str, "A digest."),
        Field("name", str, "A digest of the path's last part."),
        Field("stamp", str, "A digest of its size and time."),
        Field("excerpt", str, "A digest of some of its bytes, or empty."),
        Field("n_samples", int, "That were taken from it.", "count"),
        Field("rows", Runs | None, "Which those were, where they had no times."),
    ]),
]
# fmt: on
