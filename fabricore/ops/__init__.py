"""Tensor ops over a collective."""

__all__: list[str] = []
