"""Fetching the small public datasets. This runs while a study is prepared, never in a job."""

import hashlib
import http.client
import sys
import urllib.request
import uuid
from pathlib import Path

from tqdm import tqdm

from ddlbench.core.errors import InputError
from ddlbench.workloads.sources.published import DOWNLOADS


def download(name: str, folder: Path) -> None:
    """Fetch those of a dataset's files that the folder lacks."""
    source = DOWNLOADS[name]
    for file, checksum in source.files.items():
        if (folder / file).exists():
            continue
        try:
            _fetch_checked(source.url + file, checksum, folder / file)
        except (OSError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            raise InputError(
                f"{name} could not be downloaded ({reason}).\n"
                f"Fetch {', '.join(source.files)} from {source.url} and put them in {folder}"
            ) from None


def _fetch_checked(url: str, checksum: str, target: Path) -> None:
    """The file gets its real name only when it is complete and has the right checksum."""
    target.parent.mkdir(parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}")
    try:
        if _fetch(url, draft) != checksum:
            raise OSError(f"{target.name} arrived with the wrong checksum")
        draft.replace(target)
    finally:
        if draft.exists():
            draft.unlink()


def _fetch(url: str, target: Path) -> str:
    """Download with a progress bar, and return the MD5 checksum of what arrived."""
    checksum = hashlib.md5(usedforsecurity=False)
    label = url.rpartition("/")[2]
    with (
        urllib.request.urlopen(url, timeout=20) as response,
        target.open("wb") as file,
        tqdm(desc=label, total=response.length, unit="B", unit_scale=True, file=sys.stdout) as bar,
    ):
        while block := response.read(2**16):
            file.write(block)
            checksum.update(block)
            bar.update(len(block))
    return checksum.hexdigest()
