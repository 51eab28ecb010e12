"""NCCL's own log, which is the only place where it names its transports. Standard library only.

Each rank has NCCL write a file in the attempt's log folder. Only the subsystem INIT is asked for.
That logs when communicators and connections are made, and nothing for each collective. Once the
ranks have ended, the supervisor moves the warnings to the ranks' logs, and removes the files.

RCCL has the same variables and the same lines.
"""

import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path

from ddlbench.worker import ranklogs

#: At these levels, the user has asked for NCCL's INFO lines.
_VERBOSE_LEVELS = ("INFO", "ABORT", "TRACE")
#: If a file's name has ".whole", all of it goes to the rank's log, and not only the warnings.
_FILE_NAME = re.compile(r"nccl(?P<rank>\d+)(?P<whole>\.whole)?\.log")
#: As in "Channel 00/0 : 0[0] -> 4[0] [send] via NET/AWS Libfabric/0/GDRDMA".
_CONNECTION = re.compile(
    r"NCCL INFO (?:Channel|CollNet) .* via "
    r"(?P<transport>P2P|SHM|direct shared memory|(?:COLL)?NET/[^/]+)"
)
_NVLS_BUFFERS = "NCCL INFO NVLS comm "
_LIBFABRIC_PROVIDER = re.compile(r"NET/OFI Selected [Pp]rovider is (\w+)")
_LIBFABRIC_PLUG_IN = re.compile(r"NET/.*(Libfabric|OFI)")
_VERSION = re.compile(r"NCCL INFO [NR]CCL version")


def start(logs: Path, rank: int, is_rccl: bool, keep_whole: bool = False) -> Path | None:
    """Call this before NCCL's first use. Return the file that will name this rank's transports.

    If the user has chosen a file for the log, nothing is changed, and there may be no such file.
    """
    settings = _users_settings("rccl" if is_rccl else "nccl")
    level = settings.get("NCCL_DEBUG", "").upper()
    is_verbose = level in _VERBOSE_LEVELS
    subsystems = settings.get("NCCL_DEBUG_SUBSYS") if is_verbose else "INIT"

    # At the other levels, NCCL ignores the file.
    if (users_file := settings.get("NCCL_DEBUG_FILE")) and (is_verbose or level == "WARN"):
        return _file_of_this_process(users_file) if is_verbose and _has_init(subsystems) else None

    if subsystems is not None:
        os.environ["NCCL_DEBUG_SUBSYS"] = _with_init(subsystems)
    if not is_verbose:
        os.environ["NCCL_DEBUG"] = "INFO"
    file = logs / (f"nccl{rank}.whole.log" if is_verbose or keep_whole else f"nccl{rank}.log")
    # To NCCL, % begins a pattern such as %h.
    os.environ["NCCL_DEBUG_FILE"] = str(file).replace("%", "%%")
    return file


def transports(file: Path) -> list[str]:
    """Those through which this log's rank has connected so far. See core/transports.py."""
    names = set()
    provider = None
    for line in _lines(file):
        if connection := _CONNECTION.search(line):
            names.add(connection["transport"].replace("direct shared memory", "SHM"))
        elif _NVLS_BUFFERS in line:
            names.add("NVLS")
        elif selected := _LIBFABRIC_PROVIDER.search(line):
            provider = selected[1]
    return sorted(
        f"{name} ({provider})" if provider and _LIBFABRIC_PLUG_IN.match(name) else name
        for name in names
    )


def warnings(logs: Path) -> dict[int, list[str]]:
    """The text of each of NCCL's warnings in this attempt, by rank."""
    return {
        int(name["rank"]): [
            line.partition("NCCL WARN ")[2].strip() for line in _lines(file) if "NCCL WARN " in line
        ]
        for file, name in _files(logs)
    }


def move_to_rank_logs(logs: Path) -> None:
    """Put each rank's lines where NCCL would have printed them, and remove its file."""
    for file, name in _files(logs):
        lines = (line for line in _lines(file) if name["whole"] or _is_printed_without_info(line))
        rank_log = logs / f"rank{name['rank']}.log"
        if not rank_log.exists():
            rank_log = logs / ranklogs.LAUNCHER_LOG
            lines = (f"{name['rank']}: {line}" for line in lines)
        with rank_log.open("a", encoding="utf-8") as log:
            log.writelines(lines)
        file.unlink()


def _users_settings(library: str) -> dict[str, str]:
    """The variables as NCCL sees them. Those of the environment outrank those of its files."""
    settings = dict(os.environ)
    own_file = settings.get("NCCL_CONF_FILE") or f"{settings.get('HOME', '')}/.{library}.conf"
    for file in (own_file, f"/etc/{library}.conf"):
        for line in _lines(Path(file)):
            name, _, value = line.rstrip("\n").partition("=")
            settings.setdefault(name, value)
    return settings


def _has_init(subsystems: str | None) -> bool:
    """NCCL's default has INIT. A list that begins with ^ names the subsystems to leave out."""
    if subsystems is None:
        return True
    is_listed = bool({"INIT", "ALL"} & set(subsystems.upper().removeprefix("^").split(",")))
    return is_listed != subsystems.startswith("^")


def _with_init(subsystems: str) -> str:
    if _has_init(subsystems):
        return subsystems
    if not subsystems.startswith("^"):
        return f"{subsystems},INIT"
    left_out = subsystems.upper().removeprefix("^").split(",")
    if "ALL" in left_out:
        return "INIT"
    return "^" + ",".join(name for name in left_out if name != "INIT")


def _file_of_this_process(pattern: str) -> Path | None:
    """Without %p in the name, the ranks overwrite each other's lines."""
    values = {"%%": "%", "%h": socket.gethostname().split(".")[0], "%p": str(os.getpid())}
    if "%p" not in re.findall("%.", pattern):
        return None
    return Path(re.sub("%[%hp]", lambda match: values[match[0]], pattern))


def _is_printed_without_info(line: str) -> bool:
    return bool(line.strip()) and ("NCCL INFO" not in line or bool(_VERSION.search(line)))


def _files(logs: Path) -> list[tuple[Path, re.Match[str]]]:
    names = [(file, _FILE_NAME.fullmatch(file.name)) for file in sorted(logs.glob("nccl*.log"))]
    return [(file, name) for file, name in names if name]


def _lines(file: Path) -> Iterator[str]:
    """There are none if NCCL was never used, and so never made the file."""
    if os.access(file, os.R_OK) and file.is_file():
        with file.open(encoding="utf-8", errors="replace") as text:
            yield from text
