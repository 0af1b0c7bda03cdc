"""The model file: NetCDF or Zarr with results at its root, and a tree of records in a group.

This package knows no model. `streampca.models.schema` says which records there are.
"""
