"""Step time and memory from a stored profile, by the arithmetic of docs/advice.md. No torch."""
