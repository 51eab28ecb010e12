"""Importing TensorFlow beside torch. The other files take `tf` from here."""

import os
from contextlib import suppress
from importlib import import_module

# Otherwise TensorFlow may ask the network whether it runs in Google's cloud.
os.environ["NO_GCE_CHECK"] = "true"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")

# torch imports Triton when it first needs it, which crashes the process if TensorFlow came first.
with suppress(ImportError):
    import_module("triton")
tf = import_module("tensorflow")
