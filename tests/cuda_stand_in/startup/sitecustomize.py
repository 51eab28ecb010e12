"""Puts the stand-in into every Python process that imports torch, and leaves the others alone.

Python imports this file as it starts, when this folder is on PYTHONPATH.
"""

import sys
from importlib.machinery import PathFinder


class _AfterTorch:
    def find_spec(self, name, path, target=None):
        if name != "torch" or not (spec := PathFinder.find_spec(name, path)):
            return None
        import_torch = spec.loader.exec_module

        def import_both(module):
            import_torch(module)
            from cuda_stand_in import kernels, nccl

            nccl.install()
            kernels.install()

        spec.loader.exec_module = import_both
        return spec


sys.meta_path.insert(0, _AfterTorch())
