"""Reading the study key `script`, which is either one line of text or a list of words."""

import shlex
from typing import Any

from ddlbench.core import paths, script, spelling
from ddlbench.study import files

_EXAMPLE = "train.py --batch-size {batch_size}"
_STARTERS = ("python", "torchrun", "accelerate", "deepspeed", "srun", "mpirun")


def resolve(typed: Any) -> str:
    """The command as one text, with the script's absolute path. Raises ValueError."""
    words = _words(typed)
    if not words:
        raise ValueError(f"is empty; it must be like {_EXAMPLE}")
    first = words[0]
    if not first.endswith(".py"):
        is_starter = first.rpartition("/")[2].startswith(_STARTERS)
        advice = "; ddlbench starts the processes itself" if is_starter else ""
        raise ValueError(f'must begin with a .py file, as in {_EXAMPLE}, not "{first}"{advice}')
    path = spelling.path(first)
    if not path.is_file():
        raise ValueError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
    return script.command_of([str(path), *words[1:]])


def _words(typed: Any) -> list[str]:
    if isinstance(typed, str) and typed.lstrip().startswith("["):
        typed = files.parse(typed)  # papermill's -p gives a list as a string.
    if not isinstance(typed, list | tuple):
        return _split(spelling.text(typed))
    words = [_word(item) for item in typed]
    # A `Study` holds its command in a list of one, as it does the value of any key of a run.
    is_whole_command = len(words) == 1 and not words[0].endswith(".py")
    return _split(words[0]) if is_whole_command else words


def _split(command: str) -> list[str]:
    try:
        return [_word(word) for word in shlex.split(command)]
    except ValueError as error:
        if "quotation" not in str(error) and "escaped" not in str(error):
            raise
        problem = "unbalanced quotes" if "quotation" in str(error) else "a backslash at its end"
        raise ValueError(f"has {problem}: {command}") from None


def _word(item: Any) -> str:
    if isinstance(item, dict) and len(item) == 1:
        # In a list, YAML reads {workers} without quotes as a mapping that has no value.
        ((name, value),) = item.items()
        if spelling.is_blank(value):
            return f"{{{name}}}"
    if item is None or isinstance(item, dict | list | tuple):
        raise ValueError(f"takes the words of one command, and {item} is none; put it in quotes")
    word = str(item)
    paths.check_is_utf8(word)
    if "\0" in word:
        raise ValueError(f"{word!r} has a zero byte, which no argument can have")
    return word
