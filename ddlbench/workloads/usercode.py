"""A user's factory, named as `file.py:factory` or as `package.module:factory`.

Planning calls `locate`, which fingerprints the code without running it. `load` imports it, and
refuses if it has changed since then.
"""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

from ddlbench.core.data import Code
from ddlbench.core.errors import InputError, one_line, unknown
from ddlbench.core.records import digest, file_digest

#: The user's files that this process loaded last: the digest that each had then, by its path.
_loaded: dict[str, str] = {}


def locate(reference: str) -> Code:
    origin = reference.rpartition(":")[0]
    if origin.endswith(".py"):
        file = Path(origin)
        root = file.parent
    else:
        file, root = _find_module(origin)
    if "site-packages" in root.parts:
        # Each job's own Python finds an installed module, wherever that has it.
        return Code(reference, root=None, files={str(file): file_digest(file)})
    return Code(reference, root=str(root), files=_digests_with_imports(file, root))


def load(code: Code) -> Callable[..., Any]:
    origin, _, function = code.reference.rpartition(":")
    if code.root:
        _check_unchanged(code)
        _forget_stale_modules(code)
        if code.root in sys.path:
            sys.path.remove(code.root)
        sys.path.insert(0, code.root)
    try:
        is_file = origin.endswith(".py")
        with _writing_no_bytecode():
            module = _import_file(Path(origin)) if is_file else importlib.import_module(origin)
    except Exception as error:
        raise InputError(f"{origin} cannot be imported: {one_line(error)}") from None
    factory = getattr(module, function, None)
    if not callable(factory):
        raise InputError(f"{origin}: {unknown('function', function, _public_functions(module))}")
    return factory


@contextmanager
def _writing_no_bytecode() -> Iterator[None]:
    """Python would reuse a file's cached bytecode after an edit that was made within the same
    second and kept its size. The old code would then run under the new code's id."""
    before = sys.dont_write_bytecode
    sys.dont_write_bytecode = True
    try:
        yield
    finally:
        sys.dont_write_bytecode = before


def _public_functions(module: ModuleType) -> list[str]:
    members = vars(module).items()
    return [name for name, value in members if callable(value) and not name.startswith("_")]


def _check_unchanged(code: Code) -> None:
    """A result must come from the very code that its id was made from."""
    for path, planned_digest in code.files.items():
        if not Path(path).is_file() or file_digest(Path(path)) != planned_digest:
            raise InputError(f"{path} changed or vanished after planning; run the study again")


def _forget_stale_modules(code: Code) -> None:
    """A long-lived kernel may have imported earlier versions of these files, or files with the
    same names from another folder."""
    if all(_loaded.get(path) == planned_digest for path, planned_digest in code.files.items()):
        return
    stale_files = {*code.files, *_loaded}
    for name, module in list(sys.modules.items()):
        # Asking a lazy module for an attribute could make it import something.
        if getattr(module, "__dict__", {}).get("__file__") in stale_files:
            del sys.modules[name]
    importlib.invalidate_caches()
    _loaded.clear()
    _loaded.update(code.files)


def _import_file(path: Path) -> ModuleType:
    name = f"ddlbench_user_{digest(str(path))}"
    if name in sys.modules:
        return sys.modules[name]
    module_spec = importlib.util.spec_from_file_location(name, path)
    assert module_spec is not None
    module = importlib.util.module_from_spec(module_spec)
    sys.modules[name] = module
    try:
        # Cached bytecode would miss an edit that was made within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _find_module(name: str) -> tuple[Path, Path]:
    """A module's file, and the folder that it is imported from. The working folder comes first."""
    top, *rest = name.split(".")
    top_spec = PathFinder.find_spec(top, [str(Path.cwd())]) or importlib.util.find_spec(top)
    if top_spec is not None:
        # A package has one or more folders, and a plain module has a file.
        for location in top_spec.submodule_search_locations or [top_spec.origin or ""]:
            root = Path(location).parent
            if files := _module_files(root.joinpath(top, *rest)):
                return files[0], root
    raise InputError(f'no module "{name}" is installed or in the working folder')


def _module_files(stem: Path) -> list[Path]:
    """The files that exist for the module at this path: as a package, and as a plain module."""
    return [file for file in (stem / "__init__.py", Path(f"{stem}.py")) if file.is_file()]


def _digests_with_imports(file: Path, root: Path) -> dict[str, str]:
    """The digests of this file and of the user's files that it imports, however indirectly."""
    digests = {}
    waiting = [file]
    while waiting:
        path = waiting.pop()
        if str(path) not in digests:
            digests[str(path)] = file_digest(path)
            waiting.extend(_imported_files(path, root))
    return digests


def _imported_files(file: Path, root: Path) -> Iterator[Path]:
    """The user's files that this one imports directly."""
    for folder, dotted_name in _imports(file, root):
        # Importing a.b.c also runs a and a.b.
        stem = folder
        for part in dotted_name.strip(".").split("."):
            stem /= part
            yield from _module_files(stem)


def _imports(file: Path, root: Path) -> Iterator[tuple[Path, str]]:
    """Each dotted name that the file imports, with the folder that the name starts from."""
    try:
        syntax_tree = ast.parse(file.read_bytes(), file)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file} cannot be imported: {one_line(error)}") from None
    for node in ast.walk(syntax_tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield root, alias.name
        elif isinstance(node, ast.ImportFrom):
            # The level is the number of leading dots in a relative import.
            folder = file.parents[node.level - 1] if node.level else root
            for alias in node.names:
                yield folder, f"{node.module or ''}.{alias.name}"
