"""A model: the encoder around a backbone, building one from settings, and reopening one."""
