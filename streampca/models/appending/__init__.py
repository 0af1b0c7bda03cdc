"""`transform(append=True)`: adding to a file of scores only the samples that it lacks.

`append` takes the steps, under the output's lock. `samples` tells samples apart by their labels, `unwritten`
finds those that are still being written, and `files` reads and extends each format.
"""

from streampca.models.appending.append import Appended, append_scores
from streampca.models.appending.sidecar import forget_appends, restart_appends

__all__ = ["Appended", "append_scores", "forget_appends", "restart_appends"]
