"""Turning a plan into jobs, and following them: on Slurm, or as processes on this machine."""
