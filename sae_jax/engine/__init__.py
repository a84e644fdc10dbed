"""Runs the tasks of many trials on the available devices. It knows no particular model."""
