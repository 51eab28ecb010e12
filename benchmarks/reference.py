"""The reference study: run it, keep its records in reference/, and build its report from those.

python benchmarks/reference.py DIR [KEY=VALUE ...]    as root; runs what DIR lacks
python benchmarks/reference.py                        only rebuilds the report
"""

import io
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from links import LINKS, ROOT, on_each_link, run_on

from ddlbench.analysis.public import study_text
from ddlbench.app import workflow

HOME = ROOT / "reference"
RECORDS = HOME / "records.tar.xz"
PARTS = (*LINKS, "accuracy", "slow-link", *(f"language-{link}" for link in LINKS))
#: The two shipped studies have three repeats, because users' folders were made with those.
UNTIL_DECIDED = ("repeats=auto", "budget=25min")
#: The time to an accuracy varies with the seed, so it needs more repeats than a throughput.
UNTIL_ACCURACY_IS_DECIDED = ("repeats=auto", "budget=50min")
#: On a fast core, the study's own 8 steps of vgg11 take under a second, which is too short to time.
LONGER = ("steps=40", "exclude=")
#: These are all that the analysis reads. It needs no logs, job scripts, code or data.
KEPT = ["plan.json", "study.yaml", "partitions/*.json", "verdicts/*.json"]
KEPT += [f"{kind}/*/[!.]*.json*" for kind in ("runs", "memory", "profiles")]


def run(out: Path, *changes: str) -> None:
    run_on("200mbit", str(HOME / "slow-link.yaml"), out / "slow-link", *changes)
    on_each_link(out, "", *UNTIL_DECIDED, *LONGER, *changes)
    run_on("1gbit", "reference-accuracy", out / "accuracy", *UNTIL_ACCURACY_IS_DECIDED, *changes)
    for link in LINKS:
        run_on(link, str(HOME / "small-llama" / "study.yaml"), out / f"language-{link}", *changes)


def pack(out: Path) -> None:
    files = sorted(file for part in PARTS for glob in KEPT for file in (out / part).glob(glob))
    with tarfile.open(RECORDS, "w:xz") as archive:
        for file in files:
            # The language model's records name its folder.
            text = file.read_text(encoding="utf-8").replace(f"{ROOT}/", "")
            content = (study_text(text) if file.suffix == ".yaml" else text).encode()
            entry = tarfile.TarInfo(str(file.relative_to(out)))
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))


def unpack(into: Path, records: Path = RECORDS) -> list[Path]:
    with tarfile.open(records) as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(into)
    return [into / part for part in PARTS if (into / part).exists()]


def rebuild(into: Path) -> None:
    """Writes report.html, and its first chart as rates.svg."""
    with tempfile.TemporaryDirectory() as name:
        folders = unpack(Path(name))
        files = Path(name, "exported")
        page = Path(name, "report.html")
        workflow.report(folders, page, notebook=HOME / "report.ipynb", export=files)
        shutil.copyfile(page, into / page.name)
        shutil.copyfile(min(files.glob("*.svg")), into / "rates.svg")


if __name__ == "__main__":
    if arguments := sys.argv[1:]:
        run(Path(arguments[0]), *arguments[1:])
        pack(Path(arguments[0]))
    rebuild(HOME)
    print(f"Report: {HOME / 'report.html'}")
