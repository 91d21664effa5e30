"""Script mode, in which the caller is rank 0 and its script runs again for the others. This imports no torch."""
