"""Moves bytes between nodes over UCX."""
