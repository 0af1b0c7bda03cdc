"""Coupled modes of two fields: maximum covariance analysis and canonical correlation analysis."""
