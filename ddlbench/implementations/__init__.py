"""The ways of parallelising: for each, a torch-free description and a trainer."""
