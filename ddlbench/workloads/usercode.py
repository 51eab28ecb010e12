"""A user's factory, named as `file.py:factory` or as `package.module:factory`.

Planning calls `locate`, which fingerprints the code without running it, and then runs it under
`observing`. `load` imports it, and refuses if it has changed since then.
"""

import argparse
import ast
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from importlib.machinery import PathFinder
from itertools import accumulate
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest import mock

from ddlbench.core.data import Code
from ddlbench.core.errors import InputError, one_line, unknown
from ddlbench.core.records import digest, file_digest
from ddlbench.workloads import faults, observation

#: The user's files that this process loaded last: the digest that each had then, by its path.
_loaded: dict[str, str] = {}
#: By a factory's reference, the other inputs that this process has found to be as planned.
_loaded_inputs: dict[str, dict[str, str | None]] = {}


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


def short_name(code: Code) -> str:
    return Path(code.reference).name


def load(code: Code) -> Callable[..., Any]:
    origin, _, function = code.reference.rpartition(":")
    if code.root:
        _check_unchanged(code)
        _forget_stale_modules(code)
        if code.root in sys.path:
            sys.path.remove(code.root)
        sys.path.insert(0, code.root)
    is_file = origin.endswith(".py")
    module = sys.modules.get(module_name(Path(origin)) if is_file else origin)
    if module is None:
        with (
            _as_an_import(origin),
            observation.watching(next(iter(code.files))),
            faults.reporting(f"importing {Path(origin).name}", InputError),
        ):
            module = _import_file(Path(origin)) if is_file else importlib.import_module(origin)
    factory = getattr(module, function, None)
    if not callable(factory):
        raise InputError(f"{origin}: {unknown('function', function, _public_functions(module))}")
    return factory


def refresh(code: Code) -> None:
    """Import the code. If anything that it read in this process has changed, import it anew."""
    if changed := observation.forget_if_changed():
        _forget(changed | _loaded.keys())
    load(code)


@contextmanager
def observing(code: Code) -> Iterator[None]:
    """Import the code, and note what it reads until the block ends. See `as_observed`."""
    refresh(code)
    with observation.watching(code.reference), _writing_no_bytecode():
        yield


def as_observed(code: Code) -> Code:
    """The code with all that it has been seen to depend on, beyond the files beside it."""
    waiting = [*code.files, *observation.read_by(code.reference)]
    reached = set()
    imported = {code.reference.rpartition(":")[0]} if code.root is None else set()
    while waiting:
        name = waiting.pop()
        if name in reached:
            continue
        reached.add(name)
        waiting += observation.read_by(name)
        if name.endswith(".py") and faults.is_users_file(name):
            modules = list(_absolute_imports(Path(name)))
            imported.update(modules)
            # A module that was loaded earlier, for another factory, is found by its name.
            users_own = filter(observation.is_users_module, modules)
            waiting += filter(None, map(observation.file_of, users_own))
    outside = sorted(reached - code.files.keys())
    return replace(
        code,
        inputs={name: observation.digest_of(name) for name in outside},
        packages=observation.distributions_of(imported),
    )


def has_same_inputs(code: Code) -> bool:
    return all(observation.digest_of(name) == digest for name, digest in code.inputs.items())


def _absolute_imports(file: Path) -> Iterator[str]:
    """Importing a.b.c also imports a and a.b."""
    for level, dotted_name in _imports(file):
        if level == 0:
            yield from accumulate(dotted_name.split("."), "{}.{}".format)


@contextmanager
def _as_an_import(origin: str) -> Iterator[None]:
    """A file that parses its command line would otherwise get that of ddlbench, or of a kernel.

    That differs between planning and the jobs. With an argument that no parser knows, it fails
    alike everywhere, and `parse_known_args` gives the defaults everywhere.
    """
    arguments = [origin, "--imported-by-ddlbench"]
    with (
        mock.patch.object(sys, "argv", arguments),
        # A parser would print its usage, about an argument that the user never gave.
        mock.patch.object(argparse.ArgumentParser, "error", _exit_silently),
        _writing_no_bytecode(),
    ):
        yield


def _exit_silently(parser: argparse.ArgumentParser, message: str) -> None:
    raise SystemExit(message)


@contextmanager
def _writing_no_bytecode() -> Iterator[None]:
    """Python would reuse a file's cached bytecode after an edit that was made within the same
    second and kept its size. The old code would then run under the new code's id."""
    with mock.patch.object(sys, "dont_write_bytecode", True):
        yield


def _public_functions(module: ModuleType) -> list[str]:
    members = vars(module).items()
    return [name for name, value in members if callable(value) and not name.startswith("_")]


def _check_unchanged(code: Code) -> None:
    """A result must come from the very code that its id was made from."""
    if code.inputs and _loaded_inputs.get(code.reference) != code.inputs:
        _check_inputs(code)
    for path, planned_digest in code.files.items():
        if not Path(path).is_file() or file_digest(Path(path)) != planned_digest:
            raise InputError(f"{path} changed or vanished after planning; run the study again")


def _check_inputs(code: Code) -> None:
    """A job may have no such file or variable, if its site keeps things elsewhere."""
    for name, planned_digest in code.inputs.items():
        if not name.startswith("$") and observation.digest_of(name) not in (planned_digest, None):
            raise InputError(f"{name} changed after planning; run the study again")
    _loaded_inputs[code.reference] = code.inputs


def _forget_stale_modules(code: Code) -> None:
    """A long-lived kernel may have imported earlier versions of these files, or files with the
    same names from another folder."""
    if all(_loaded.get(path) == planned_digest for path, planned_digest in code.files.items()):
        return
    is_from_same_folder = all(Path(path).is_relative_to(code.root or "") for path in _loaded)
    is_edited = any(_loaded.get(path, digest) != digest for path, digest in code.files.items())
    if is_edited or not is_from_same_folder:
        _forget({*code.files, *_loaded, *observation.all_read()})
    else:
        _forget(code.files.keys() - _loaded.keys())
    _loaded.update(code.files)


def _forget(files: Set[str]) -> None:
    real_paths = {os.path.realpath(file) for file in files}
    for name, module in list(sys.modules.items()):
        # Asking a lazy module for an attribute could make it import something.
        file: Any = getattr(module, "__dict__", {}).get("__file__")
        is_users_text = isinstance(file, str) and file.endswith(".py") and "-packages/" not in file
        if is_users_text and os.path.realpath(file) in real_paths and name != "__main__":
            del sys.modules[name]
    importlib.invalidate_caches()
    for file in files:
        _loaded.pop(file, None)


def module_name(path: Path) -> str:
    return f"ddlbench_user_{digest(str(path))}"


def _import_file(path: Path) -> ModuleType:
    name = module_name(path)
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
    """The files beside it, or in packages beside it, that this one imports directly."""
    for level, dotted_name in _imports(file):
        folder = file.parents[level - 1] if level else root
        yield from _files_along(folder, dotted_name.strip(".").split("."))


def _files_along(folder: Path, parts: list[str]) -> Iterator[Path]:
    """Importing a.b.c also runs a and a.b."""
    for length in range(1, len(parts) + 1):
        yield from _module_files(folder.joinpath(*parts[:length]))


def _imports(file: Path) -> list[tuple[int, str]]:
    """Each dotted name that the file imports, after the number of its leading dots."""
    try:
        return _imports_in_source(file.read_bytes(), file)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{file} cannot be imported: {one_line(error)}") from None


@cache  # A library that is used from its checkout may have a thousand files.
def _imports_in_source(source: bytes, file: Path) -> list[tuple[int, str]]:
    imports = []
    waiting: list[ast.AST] = [ast.parse(source, file)]
    while waiting:
        node = waiting.pop()
        if isinstance(node, ast.Import):
            imports += [(0, alias.name) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            imports += [(node.level, f"{node.module or ''}.{alias.name}") for alias in node.names]
        else:
            waiting += (it for it in ast.iter_child_nodes(node) if not isinstance(it, ast.expr))
    return imports
