"""Scripts that regenerate the published tables, and the benchmarks."""
