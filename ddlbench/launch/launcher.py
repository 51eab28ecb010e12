"""The record of a job that is not known to have ended."""

from dataclasses import dataclass, field, fields
from pathlib import Path

from ddlbench.core import records


@dataclass(kw_only=True)
class OpenJob:
    """A job that is not known to have ended. It is stored as jobs/open/TOKEN.json."""

    name: str
    token: str
    job_id: str | None = None
    scheduler: str
    host: str
    folder: str
    tasks: list[str]
    detail: str = "submitted"
    partitions: list[str] = field(default_factory=list)
    allocation: str | None = None
    log_from: int = 0
    doubted_until: float = 0

    @classmethod
    def load(cls, path: Path) -> "OpenJob | None":
        record = records.read(path)
        if record is None:
            return None
        return cls(**{each.name: record[each.name] for each in fields(cls) if each.name in record})
