"""The ways of parallelising: a torch-free description of each, and a trainer that the worker loads."""
