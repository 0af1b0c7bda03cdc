"""Probabilistic PCA.

`latent` holds the Gaussian model, and `em` the iteration that fits it to data with gaps. `fit` chooses
between that and the closed form, and `posterior` applies a fitted model to samples.
"""
