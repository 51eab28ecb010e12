"""The public path of the errors that plug-ins raise and programs catch."""

from ddlbench.core.errors import InputError, Trouble, Unavailable, Unsupported

__all__ = ["InputError", "Trouble", "Unavailable", "Unsupported"]
