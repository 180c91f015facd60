"""A run's directory: its description, checkpoints, lock and curves."""

from fsl_jax.workdir.directory import Workdir

__all__ = ["Workdir"]
