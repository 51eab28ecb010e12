"""Arithmetic on batches, schedules and stored profiles. No torch."""
