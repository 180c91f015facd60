"""A user's own photos -> predictions, by the inference that the benchmarks use."""
