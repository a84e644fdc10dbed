"""Array operations in the forms that XLA runs quickly, apart from the mathematics."""
