"""A study: its parameters, the runs that they expand to, and the folder that holds the records."""
