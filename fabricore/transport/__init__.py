"""The data plane: moving and reducing bytes between the ranks of one group."""
