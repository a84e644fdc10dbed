"""Array mathematics: pure functions with no model and no training loop."""
