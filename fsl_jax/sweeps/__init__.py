"""Sweeps: the papers' tables and users' own studies, as jobs that are done once."""
