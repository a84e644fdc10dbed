"""Runs any stage over many trials. It knows no particular model."""
