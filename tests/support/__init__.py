"""What the tests, the fixtures and the benchmarks share."""
