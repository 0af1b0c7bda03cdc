"""Which samples a model has absorbed, known by their labels and by fingerprints of their values."""

from streampca.manifest.comparison import Comparison
from streampca.manifest.keys import SampleKeys
from streampca.manifest.manifest import Manifest
from streampca.manifest.recording import Recording

__all__ = ["Comparison", "Manifest", "Recording", "SampleKeys"]
