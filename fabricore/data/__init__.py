"""Dividing loaders among the ranks, resuming them, and gathering their rows. Users reach it through `Fabric`."""
