"""Embedding, test episodes and their intervals, stored results, and comparisons."""
