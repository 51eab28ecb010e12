"""Finding the files of a format whose files have fixed names."""

import re
from pathlib import Path

from ddlbench.core.errors import InputError
from ddlbench.workloads.sources.tree import Folder


def find_set(tree: Folder, patterns: dict[str, str], format_name: str) -> list[str]:
    """One file for each pattern, in their order, or none if the tree has no file of this format.

    `patterns` has a regular expression for each file, by the name that messages should use.
    """
    # One pass with all the patterns comes first, because the tree may hold a million images.
    candidates = sorted(_matching(tree.names, "|".join(patterns.values())))
    if not candidates:
        return []

    matches = []
    for usual_name, pattern in patterns.items():
        names = _matching(candidates, pattern)
        if not names:
            raise InputError(f"{tree.path} has {format_name} files, but not {usual_name}")
        matches.append(names)

    # Copies under one top folder, such as packed and unpacked ones, are taken to be the same set.
    top_folders = sorted({name.split("/")[0] for name in candidates if "/" in name})
    if len(top_folders) > 1 and any(_are_in_several_folders(names) for names in matches):
        raise InputError(
            f"{tree.path} holds several sets of {format_name} files ({', '.join(top_folders)})"
        )
    return [names[0] for names in matches]


def _matching(names: list[str], pattern: str) -> list[str]:
    """The paths whose last part matches the pattern."""
    last_part = re.compile(f"(^|/)({pattern})$", re.IGNORECASE)
    return [name for name in names if last_part.search(name)]


def _are_in_several_folders(names: list[str]) -> bool:
    return len({Path(name).parent for name in names}) > 1
