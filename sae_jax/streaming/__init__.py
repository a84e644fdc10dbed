"""Rows that need not fit in memory: find them in their files, split them and shuffle them."""
