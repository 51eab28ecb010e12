"""The ways of parallelising. Each has a description, which needs no torch, and a trainer."""
