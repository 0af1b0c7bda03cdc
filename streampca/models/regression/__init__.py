"""Maps of the regression of a field on an index."""
