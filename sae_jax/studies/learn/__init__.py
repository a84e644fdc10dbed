"""Sparse dictionaries of unlabelled rows."""
