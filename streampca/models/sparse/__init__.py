"""Sparse PCA."""
