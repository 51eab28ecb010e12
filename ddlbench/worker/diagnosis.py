"""Why a rank died. Standard library only.

When one rank dies, its peers soon fail too, with nothing to report but a lost connection. The
cause is therefore sought in the rank that died first. The evidence is in the attempt's log folder:
what the ranks and srun printed, NCCL's warnings, and in error.json the first exception that any
rank raised.
"""

import re
import signal
from dataclasses import dataclass
from pathlib import Path

from ddlbench.core import records
from ddlbench.core.errors import MPI_ADVICE, Unavailable, Unsupported, one_line
from ddlbench.worker import allocation_failures, nccl_log, ranklogs

#: How Slurm says that it killed a process for using too much memory.
#: The capitals tell it from a rank's own "CUDA out of memory", which can be in the same log.
OUT_OF_MEMORY = re.compile(r"Out Of Memory|(?i:oom[-_]kill|exceeded (job )?memory limit)")
#: NCCL's errors name only the kind of call that failed, on this rank or another. Its warnings
#: have the cause.
_NCCL_FAILED = re.compile(r"unhandled (cuda|system) error|remote process exited")
#: If Horovod's own thread fails on one rank, it logs the cause there, and all ranks get this error.
_HOROVOD_SHUT_DOWN = "Horovod has been shut down"
_HOROVOD_THREAD_FAILED = re.compile(r"Horovod background loop uncaught exception: (.*)")
#: How the last words of a process begin, if C++ or ROCm's runtime aborts it.
_ABORTING = re.compile(r"terminate called|Aborting with error")
_LOST_PEER = re.compile(r"Connection (closed|reset)|Broken pipe|Horovod.*(Internal|shut down)")
_SRUN_RANK_ENDED = re.compile(r"srun: error: .*: tasks? (?P<rank>\d+)[-,\d]*: (?P<how>.+)")
_STEP_CANCELLED = re.compile(r"\*\*\* STEP \S+ ON \S+ CANCELLED AT")
_SRUN_CANNOT_EXECUTE = re.compile(r"execve\(\): (?P<problem>.*)")
#: MPI ends the process by itself. These are the words of Open MPI, and of MPICH and its relatives.
_MPI_DID_NOT_START = re.compile(r"error occurred in MPI_Init|Fatal error in (P?MPI|internal)_Init")
_LOOKS_LIKE_AN_ERROR = re.compile("error|what|errno|fatal", re.IGNORECASE)

_ERROR_REPORT = "error.json"
_LONGEST_REASON = 500


@dataclass(frozen=True)
class Failure:
    """The status and the reason of a task that did not finish."""

    status: str
    reason: str
    #: Whether it was stopped through no fault of its own, so that it could go on later.
    is_cut_off: bool = False


def report_error(error: BaseException, rank: int, logs: Path) -> None:
    """A rank calls this when its task raises an exception. Only the first report is kept."""
    failure = _failure_of(error)
    report = {"status": failure.status, "reason": failure.reason, "rank": rank}
    report["message"] = "\n".join(_message_lines(error))
    # If the study folder has been moved, writing would create it again in its old place.
    if logs.is_dir():
        records.write(logs / _ERROR_REPORT, report, replace=False)


def has_error_report(logs: Path) -> bool:
    return (logs / _ERROR_REPORT).exists()


def is_lost_peer(error: BaseException) -> bool:
    """Whether this exception only says that another rank has gone."""
    return bool(_LOST_PEER.search(one_line(error)))


def out_of_memory_kills() -> int:
    """How many processes Linux has killed for lack of memory since it started. Elsewhere, 0."""
    counters = Path("/proc/vmstat")
    if counters.exists() and (match := re.search(r"oom_kill (\d+)", counters.read_text())):
        return int(match[1])
    return 0


def cause_of_death(exit_statuses: list[int | None], logs: Path, was_memory_short: bool) -> Failure:
    """Explain why one of the supervisor's processes has failed.

    `was_memory_short` says whether Linux killed any process for lack of memory while they ran.
    """
    launcher_output = (logs / ranklogs.LAUNCHER_LOG).read_text(errors="replace")
    rank, how_it_ended = _first_to_die(exit_statuses, launcher_output)

    was_killed = "kill" in how_it_ended.lower()
    if OUT_OF_MEMORY.search(launcher_output) or (was_killed and was_memory_short):
        return Failure("out_of_memory", f"rank {rank} was killed for its memory")

    if _was_stopped_by_slurm(launcher_output):
        reason = "Slurm stopped the ranks, as it does when a pre-empted job has a grace time"
        return Failure("failed", reason, is_cut_off=True)

    output = ranklogs.output_of(logs, rank)
    report = records.read(logs / _ERROR_REPORT)
    # If this rank died with no exception, another rank's report is only about the lost connection.
    if report and (report["rank"] == rank or "Traceback" in output):
        failure = Failure(report["status"], report["reason"])
        return _with_logged_cause(failure, report.get("message", ""), logs)

    if refusal := _SRUN_CANNOT_EXECUTE.search(launcher_output):
        return Failure("unavailable", refusal["problem"])

    if _MPI_DID_NOT_START.search(output):
        return Failure(
            "failed", _with_cause(f"MPI did not start; {MPI_ADVICE}", _first_error_line(output))
        )

    reason = f"rank {rank} {how_it_ended}"
    # What it printed earlier does not count, because torch recovers from some failed allocations.
    aborting = _ABORTING.search(output)
    last_words = output[aborting.start() :] if aborting else ""
    if cause := allocation_failures.in_lines(last_words.splitlines()):
        failure = Failure("out_of_memory", _with_cause(reason, cause))
    else:
        failure = Failure("failed", _with_cause(reason, _first_error_line(output)))
    return _with_logged_cause(failure, last_words, logs)


def _was_stopped_by_slurm(launcher_output: str) -> bool:
    """srun also has the step cancelled, but only after it has said that a rank ended."""
    before_any_end = _SRUN_RANK_ENDED.split(launcher_output, maxsplit=1)[0]
    return bool(_STEP_CANCELLED.search(before_any_end))


def _first_to_die(exit_statuses: list[int | None], launcher_output: str) -> tuple[int, str]:
    """Its rank, and how it ended, in words that can follow "rank 3"."""
    # srun has one exit status for all its ranks, but it prints which of them ended first.
    if ended := _SRUN_RANK_ENDED.search(launcher_output):
        return int(ended["rank"]), f"ended: {ended['how']}"
    rank, status = next((rank, status) for rank, status in enumerate(exit_statuses) if status)
    if status < 0:
        return rank, f"was killed by {signal.Signals(-status).name}"
    return rank, f"exited with status {status}"


def _first_error_line(output: str) -> str | None:
    for line in output.splitlines():
        if _LOOKS_LIKE_AN_ERROR.search(line):
            return line.strip()
    return None


def _failure_of(error: BaseException) -> Failure:
    """What the exception itself says. The logs may know more."""
    reason = one_line(error)
    if isinstance(error, Unavailable):
        return Failure("unavailable", reason)
    if isinstance(error, Unsupported):
        return Failure("unsupported", reason)
    cause = allocation_failures.in_first_line(reason)
    cause = cause or allocation_failures.in_lines(_message_lines(error))
    return Failure("out_of_memory" if cause else "failed", _with_cause(reason, cause))


def _message_lines(error: BaseException) -> list[str]:
    """The whole text of the error and of its causes, with the innermost first."""
    inner = _message_lines(error.__cause__) if error.__cause__ else []
    return [*inner, *str(error).splitlines()]


def _with_logged_cause(failure: Failure, message: str, logs: Path) -> Failure:
    """NCCL and Horovod only log why they failed. `message` is the text of the rank's error."""
    if failure.status == "failed" and _HOROVOD_SHUT_DOWN in message:
        return _with_horovods_cause(failure, logs)
    if _NCCL_FAILED.search(message) and not allocation_failures.names_cuda_failure(message):
        return _with_nccls_cause(failure, logs)
    return failure


def _with_horovods_cause(failure: Failure, logs: Path) -> Failure:
    for log in sorted(logs.glob("*.log")):
        for cause in _HOROVOD_THREAD_FAILED.findall(log.read_text(errors="replace")):
            if allocation_failures.in_first_line(cause):
                return Failure("out_of_memory", _with_cause("Horovod's thread failed", cause))
    return failure


def _with_nccls_cause(failure: Failure, logs: Path) -> Failure:
    by_rank = nccl_log.warnings(logs)
    for rank, warnings in by_rank.items():
        if cause := allocation_failures.in_lines(warnings):
            return Failure("out_of_memory", _with_cause(failure.reason, f"rank {rank}: {cause}"))
    for rank, warnings in by_rank.items():
        # This overrules an error whose last line says only that NCCL got no buffer.
        if cause := next(filter(allocation_failures.names_cuda_failure, warnings), None):
            return Failure("failed", _with_cause(failure.reason, f"rank {rank}: {cause}"))
    return failure


def _with_cause(reason: str, cause: str | None) -> str:
    """If they are too long together, it is the reason that is cut."""
    if not cause or cause in reason:
        return reason
    ending = f"; {cause}"[: _LONGEST_REASON * 3 // 4]
    return reason[: _LONGEST_REASON - len(ending)] + ending
