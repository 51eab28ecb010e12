"""Finding, fingerprinting and importing a user's `file.py:factory` or `package.module:factory`."""

import ast
import importlib
import importlib.util
import sys
from collections.abc import Callable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from ddlbench.core.data import Code
from ddlbench.core.errors import InputError, one_line, unknown
from ddlbench.core.records import digest, file_digest

_imported: dict[str, str] = {}  # path: its digest when this process last loaded it


def locate(reference: str) -> Code:
    where = reference.rpartition(":")[0]
    if where.endswith(".py"):
        file, root = Path(where), Path(where).parent
    else:
        file, root = _find_module(where)
    if "site-packages" in root.parts:
        return Code(reference, None, {str(file): file_digest(file)})
    files: dict[str, str] = {}
    waiting = [file]
    while waiting:
        if str(path := waiting.pop()) not in files:
            files[str(path)] = file_digest(path)
            waiting.extend(_neighbours(path, root))
    return Code(reference, str(root), files)


def load(code: Code) -> Callable[..., Any]:
    where, _, name = code.reference.rpartition(":")
    if code.root:
        _check_and_refresh(code)
        if code.root in sys.path:
            sys.path.remove(code.root)
        sys.path.insert(0, code.root)
    try:
        is_file = where.endswith(".py")
        module = _import_file(Path(where)) if is_file else importlib.import_module(where)
    except Exception as error:
        raise InputError(f"{where} cannot be imported: {one_line(error)}") from None
    if not callable(factory := getattr(module, name, None)):
        own = [key for key, value in vars(module).items() if callable(value) and key[0] != "_"]
        raise InputError(f"{where}: {unknown('function', name, own)}")
    return factory


def _check_and_refresh(code: Code) -> None:
    """A result must come from the very code that its id was made from."""
    for path, planned in code.files.items():
        if not Path(path).is_file() or file_digest(Path(path)) != planned:
            raise InputError(f"{path} changed or vanished after planning; run the study again")
    if any(_imported.get(path) != planned for path, planned in code.files.items()):
        # A long-lived kernel may hold these files as they were, or another folder's of their names.
        for name, module in list(sys.modules.items()):
            if getattr(module, "__dict__", {}).get("__file__") in code.files | _imported:
                del sys.modules[name]
        importlib.invalidate_caches()
        _imported.clear()
        _imported.update(code.files)


def _import_file(path: Path) -> Any:
    name = f"ddlbench_user_{digest(str(path))}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:  # from source: cached bytecode misses an edit made within the same second
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _find_module(name: str) -> tuple[Path, Path]:
    """A module's file, and the folder that it is imported from. The working folder comes first."""
    top, *rest = name.split(".")
    found = PathFinder.find_spec(top, [str(Path.cwd())]) or importlib.util.find_spec(top)
    if found is not None:
        places = found.submodule_search_locations or [found.origin or ""]
        for root in (Path(place).parent for place in places):
            if files := list(_module_files(root.joinpath(top, *rest))):
                return files[0], root
    raise InputError(f'no module "{name}" is installed or in the working folder')


def _module_files(stem: Path) -> Iterator[Path]:
    return (file for file in (stem / "__init__.py", Path(f"{stem}.py")) if file.is_file())


def _neighbours(file: Path, root: Path) -> Iterator[Path]:
    """The files under `root` that this one imports."""
    try:
        tree = ast.parse(file.read_bytes(), file)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file} cannot be imported: {one_line(error)}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            base, names = root, [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = file.parents[node.level - 1] if node.level else root
            names = [f"{node.module or ''}.{alias.name}" for alias in node.names]
        else:
            continue
        for parts in (name.strip(".").split(".") for name in names):
            for length in range(1, len(parts) + 1):
                yield from _module_files(base.joinpath(*parts[:length]))
