"""Writing results to files: atomically, in bounded memory, and never over an input."""

from streampca.writers.dispatch import check_output, write

__all__ = ["check_output", "write"]
