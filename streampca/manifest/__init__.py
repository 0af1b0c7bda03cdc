"""The manifest: which samples a model has absorbed, so that `update` adds each sample exactly once.

These terms are used throughout:

step, series
    A source's samples form a grid of time steps by series, such as ensemble members. Most have one series.
part
    One file or store of a source. Data in memory is a single part.
fingerprint
    The product of a sample's values with a fixed pseudo-random vector.
segment
    Consecutive absorbed steps, with their times and fingerprints. A manifest is mainly a list of segments.
    A long segment keeps only the sum of the fingerprints over each *block* of steps.
link
    A range of a segment that a part held when it was last read.

For `update`, `comparison.compare` classifies each sample in these steps:

1. Skip the parts whose signature (size and modification time) is as recorded. Their samples are *known*.
2. Read the other parts once, for each sample's fingerprint and to see whether it is written (`scan`).
3. Find the segments in the source (`locating`): by time and series where those are unique, and otherwise
   by searching for runs of equal fingerprints. Compare the fingerprints there (`matching`).
4. A sample at the position of an absorbed one is *known* if their fingerprints are equal, and otherwise
   *revised*, which is an error by default.
5. Any other sample is *unwritten*, and waits, if a variable or a Zarr chunk of it is still empty. It also
   waits if it is within `lag` of the newest. What remains is *new*, and counts once if two files hold it.

The caller absorbs the new samples, and `recording.manifest_after` enters them. `fit` and `partial_fit`
compare nothing, and enter their whole source through a `recording.Recording`. `merging` joins manifests.
"""

from streampca.manifest.keys import SampleKeys
from streampca.manifest.manifest import Manifest

__all__ = ["Manifest", "SampleKeys"]
