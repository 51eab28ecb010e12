"""Datasets in the forms that people have them, turned into the few that a job reads."""
