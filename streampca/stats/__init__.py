"""Statistics that follow from a fitted eigensystem: the number of modes, errors, limits and rotations."""
