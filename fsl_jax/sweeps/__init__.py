"""Named sweeps: the tables, turning one into jobs, and running those."""
