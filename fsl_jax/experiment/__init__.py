"""Whole runs: `run` trains and tests, and `retest` tests a finished run again."""

from fsl_jax.experiment.running import retest, retest_all, run

__all__ = ["retest", "retest_all", "run"]
