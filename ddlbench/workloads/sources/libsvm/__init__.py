"""LIBSVM files, also called SVMlight files. Each line is a sample, as in `-1 3:0.5 11:2`.

    files.py      recognising such a file, and the held-out file that belongs to it. Start here
    parsing.py    from a file's lines to blocks of rows, by scikit-learn's parser
    dataset.py    from those blocks to the dense arrays that jobs read

NumPy and scikit-learn are imported only when there is such a file to read.
"""

from importlib.util import find_spec
from pathlib import Path

from ddlbench.core.errors import InputError
from ddlbench.core.options import CAUSAL_LM
from ddlbench.workloads.sources.contents import Contents, Request
from ddlbench.workloads.sources.libsvm import files
from ddlbench.workloads.sources.tree import Folder


def read_file(path: Path, request: Request) -> Contents | None:
    names = [each.name for each in files.with_its_held_out_file(path)]
    if not names or (request.objective == CAUSAL_LM and files.is_named_as_text(path.name)):
        return None
    return _read(Folder(path.parent, names), names, request)


def read_folder(tree: Folder, request: Request) -> Contents | None:
    names = [] if request.objective == CAUSAL_LM else files.splits_in(tree)
    return _read(tree, names, request) if names else None


def _read(tree: Folder, names: list[str], request: Request) -> Contents:
    if not find_spec("sklearn"):
        raise InputError(
            f"{tree.describe(names[0])} is a LIBSVM file, which needs scikit-learn; "
            "run pip install 'ddlbench[libsvm]'"
        )
    from ddlbench.workloads.sources.libsvm import dataset

    return dataset.read(tree, names, request.objective)
