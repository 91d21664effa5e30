"""`fabric.steps`: optimizer steps over several micro-batches, which do not depend on the number of ranks."""
