"""Linen modules, learners and classifiers, as pure functions."""
