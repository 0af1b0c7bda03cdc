"""Dense linear algebra on arrays in memory: products in `blas`, decompositions in `eigen`."""
