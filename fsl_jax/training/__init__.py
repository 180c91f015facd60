"""Objectives and their terms, optimisers, the step, and the loop."""
