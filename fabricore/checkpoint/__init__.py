"""Saving and loading state, as one file or as shards. Users reach it through `Fabric`."""
