"""What users touch: the command line, the Python interface, the notebooks' driver, the widgets."""
