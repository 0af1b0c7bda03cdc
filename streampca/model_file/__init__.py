"""The model file: NetCDF or Zarr, with the results at its root and a tree of records in a group.

`records` turns objects into that tree, `container` stores it, and `version1` migrates the files of release
0.1.0. This package knows no model: `streampca.models.schema` says which records there are.
"""
