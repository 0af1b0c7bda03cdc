"""Hilbert PCA, and the PCA of complex data."""
