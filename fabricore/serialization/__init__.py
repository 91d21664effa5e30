"""Turning objects, tensors and exceptions into bytes that another process can rebuild."""
