"""Sparse PCA.

`alternation` finds the loadings from products with the covariance, with `lasso` for its regressions. `fit`
gets those products from the data.
"""
