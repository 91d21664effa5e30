"""Finding where a program on N ranks first differs from the same program in one process.

The program runs on the ranks, which record their batches, random numbers and steps. Then one process runs it with
those batches and numbers joined, and measures its steps against theirs. Everything here but `verdict` and `explain`
runs inside those processes, and patches only them.
"""
