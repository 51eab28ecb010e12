"""Turning source files that import ddlbench into ones that do not.

A template imports what it needs from ddlbench, such as a built-in model or the random crop. That
definition is copied into the exported file, with those that it uses in turn, and nothing else. So
the script and the benchmark cannot drift apart. Imports that a file does not use are dropped, which
lets a template list all that it might need.
"""

import ast
import re
import sys
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ddlbench.export.literals import LINE_LENGTH

#: Copied definitions take the place of this line, or else go to the end of the file.
PLACE = "# copied definitions"
_ROOT = Path(__file__).parents[2]
_PLAIN_ERRORS = ("InputError", "Unsupported")


class _Import(NamedTuple):
    module: str
    #: It is None if the module itself is imported.
    name: str | None
    alias: str | None = None

    @property
    def bound_name(self) -> str:
        return self.alias or self.name or self.module.partition(".")[0]

    @property
    def is_of_ddlbench(self) -> bool:
        return self.module.startswith("ddlbench.")


class _Module:
    """The top level of a source file."""

    def __init__(self, text: str) -> None:
        self.lines = text.split("\n")
        self.tree = ast.parse(text)
        self.imports: dict[str, _Import] = {}
        self.definitions: dict[str, ast.stmt] = {}
        # A framework may be imported within `try`.
        tried = [it for node in self.tree.body if isinstance(node, ast.Try) for it in node.body]
        for node in [*self.tree.body, *tried]:
            if isinstance(node, ast.Import):
                imports = [_Import(it.name, None, it.asname) for it in node.names]
            elif isinstance(node, ast.ImportFrom):
                imports = [_Import(str(node.module), it.name, it.asname) for it in node.names]
            else:
                imports = []
                self.definitions |= dict.fromkeys(_defined_by(node), node)
            self.imports |= {it.bound_name: it for it in imports}

    def text_of(self, node: ast.stmt) -> str:
        """With its decorators, and the comment above it."""
        first = min(it.lineno for it in [node, *getattr(node, "decorator_list", [])]) - 1
        while self.lines[first - 1].startswith("#"):
            first -= 1
        return "\n".join(self.lines[first : node.end_lineno])


class _File:
    """An exported file, while definitions are being copied into it."""

    def __init__(self, name: str, text: str, homes: dict[_Import, "_File"]) -> None:
        self.name = name
        self.source = _Module(text)
        #: The file into which each definition has been copied. All files share this.
        self.homes = homes
        self.imports: set[_Import] = set()
        self.copies: list[str] = []
        self.names = set(self.source.definitions)

    def resolve(self, module: _Module, origin: str | None, node: ast.AST, home: "_File") -> None:
        """Provide the names that this code uses. `origin` names its module, if it is ddlbench's."""
        for name, attribute in _references(node):
            imported = module.imports.get(name)
            if imported is None:
                if origin and name in module.definitions:
                    self._copy(_Import(origin, name), home)
            elif not imported.is_of_ddlbench:
                self.imports.add(imported)
            elif _is_module(imported):
                if attribute:
                    self._copy(_Import(f"{imported.module}.{imported.name}", attribute), home)
            elif imported.name not in _PLAIN_ERRORS:
                self._copy(imported._replace(alias=None), home)

    def _copy(self, wanted: _Import, home: "_File") -> None:
        assert wanted.name
        if wanted not in self.homes:
            self.homes[wanted] = home
            assert wanted.name not in home.names, f"{home.name} defines {wanted.name} twice"
            home.names.add(wanted.name)
            module = _read(wanted.module)
            node = module.definitions[wanted.name]
            # One statement may define several names.
            self.homes |= {wanted._replace(name=name): home for name in _defined_by(node)}
            home.resolve(module, wanted.module, node, home)
            home.copies.append(_unqualified(module.text_of(node), module))
        if self.homes[wanted] is not self:
            self.imports.add(_Import(self.homes[wanted].name, wanted.name))

    def text(self, siblings: Iterable[str], renamed: dict[str, str]) -> str:
        docstring, *statements = self.source.tree.body
        imports = [it for it in statements if isinstance(it, ast.Import | ast.ImportFrom)]
        last_of_heading = imports[-1] if imports else docstring
        body = "\n".join(self.source.lines[last_of_heading.end_lineno :])
        before, _, after = body.partition(f"\n{PLACE}\n")
        copies = "\n".join(self.copies)
        for old, new in renamed.items():
            copies = re.sub(rf"\b{old}\b", new, copies)
        wanted = {it._replace(name=renamed.get(it.name or "", it.name)) for it in self.imports}
        heading = [self.source.text_of(docstring), _import_lines(wanted, siblings)]
        return _spaced("\n\n".join([*heading, before, copies, after]))


def detached(sources: dict[str, str], helpers: dict[str, str]) -> dict[str, str]:
    """Each module's text, without ddlbench. A module may import only those before it.

    `helpers` names, for some modules, another that gets their copied definitions. A module that
    remains empty is left out. Importing a private name `as` another renames it.
    """
    homes: dict[_Import, _File] = {}
    files = {name: _File(name, text, homes) for name, text in sources.items()}
    renamed = {}
    for name, file in files.items():
        file.resolve(file.source, None, file.source.tree, files[helpers.get(name, name)])
        for it in file.source.imports.values():
            if it.is_of_ddlbench and it.alias and it._replace(alias=None) in homes:
                renamed[str(it.name)] = it.alias
    return {name: file.text(sources, renamed) for name, file in files.items() if file.names}


@cache
def _read(module: str) -> _Module:
    return _Module(_path_of(module).read_text(encoding="utf-8"))


def _path_of(module: str) -> Path:
    return _ROOT.joinpath(*module.split(".")).with_suffix(".py")


def _is_module(imported: _Import) -> bool:
    return imported.is_of_ddlbench and _path_of(f"{imported.module}.{imported.name}").is_file()


def _defined_by(node: ast.stmt) -> list[str]:
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Assign | ast.AnnAssign):
        names = (it for it in ast.walk(node) if isinstance(it, ast.Name))
        return [it.id for it in names if isinstance(it.ctx, ast.Store)]
    return []


def _references(node: ast.AST, local: frozenset[str] = frozenset()) -> list[tuple[str, str | None]]:
    """Each global name that the code reads, with the attribute that it takes of it, if any."""
    if isinstance(node, ast.FunctionDef):
        for it in ast.walk(node):
            if isinstance(it, ast.arg):
                local |= {it.arg}
            elif isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store):
                local |= {it.id}
    if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
        return [] if node.value.id in local else [(node.value.id, node.attr)]
    if isinstance(node, ast.Name):
        return [(node.id, None)] if isinstance(node.ctx, ast.Load) and node.id not in local else []
    return [it for child in ast.iter_child_nodes(node) for it in _references(child, local)]


def _unqualified(text: str, module: _Module) -> str:
    """As in `tensors(x)` for `nested.tensors(x)`, since all definitions are now in one file."""
    for name, imported in module.imports.items():
        if _is_module(imported):
            members = "|".join(_read(f"{imported.module}.{imported.name}").definitions)
            text = re.sub(rf"(?<![\w.]){name}\.({members})\b", r"\1", text)
    return re.sub(rf"\b({'|'.join(_PLAIN_ERRORS)})\b", "ValueError", text)


def _import_lines(imports: set[_Import], siblings: Iterable[str]) -> str:
    """In the order that isort and ruff want: the standard library, packages, and siblings."""
    standard = {it for it in imports if it.module.partition(".")[0] in sys.stdlib_module_names}
    own = {it for it in imports if it.module in siblings}
    sections = [_section(standard), _section(imports - standard - own)]
    if own:
        # ruff would otherwise sort these by whether it is run from the folder that holds them.
        sections.append(f"# isort: split\n{_section(own)}")
    return "\n\n".join(filter(None, sections))


def _section(imports: set[_Import]) -> str:
    plain = sorted((it for it in imports if it.name is None), key=lambda it: it.module.lower())
    lines = [f"import {it.module}" + (f" as {it.alias}" if it.alias else "") for it in plain]
    by_line = defaultdict(list)
    for it in imports - set(plain):
        name = f"{it.name} as {it.alias}" if it.alias else str(it.name)
        by_line[it.module, it.alias or ""].append(name)
    for module, alias in sorted(by_line, key=lambda key: (key[0].lower(), key[1])):
        # Constants come first, then classes, and then functions.
        names = by_line[module, alias]
        names.sort(key=lambda it: (not it.isupper(), not it[0].isupper(), it.lower()))
        line = f"from {module} import {', '.join(names)}"
        if len(line) > LINE_LENGTH:
            line = "\n".join([f"from {module} import (", *(f"    {it}," for it in names), ")"])
        lines.append(line)
    return "\n".join(lines)


def _spaced(text: str) -> str:
    """Two blank lines around each function and class, and at most one anywhere else."""
    module = _Module(re.sub(r"\n{3,}", "\n\n", text))
    pieces = []
    previous = None
    for node in module.tree.body:
        piece = module.text_of(node)
        if previous:
            first_line = (node.end_lineno or 0) - piece.count("\n")
            gap = min(first_line - (previous.end_lineno or 0) - 1, 1)
            is_apart = {type(node), type(previous)} & {ast.FunctionDef, ast.ClassDef}
            blank_lines = 2 if is_apart else gap
            pieces.append("\n" * (1 + blank_lines))
        pieces.append(piece)
        previous = node
    return "".join(pieces) + "\n"
