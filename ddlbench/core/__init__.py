"""The types that every other package shares. They need only the standard library."""
