"""Records without accounts, hosts and paths, for a report that is to be published.

Messages from Slurm or from a failed rank can hold any of those in any form, so they go whole.
"""

import re
from pathlib import PurePath

import yaml

from ddlbench.core.records import Record

_FROM_A_PATH_ON = re.compile(r"""(?:^|(?<=[\s"'(=]))[~/]\S.*""", re.DOTALL)
_OURS = ("unsupported", "diverged")  # the statuses whose reasons ddlbench words itself
LEFT_OUT = "(left out of a public report)"


def runs(found: list[Record], studies: dict[str, str]) -> list[Record]:
    """`studies` gives each folder's public name."""
    nodes = {
        name: f"node {n}" for n, name in enumerate(sorted({r["node"] for r in found} - {None}), 1)
    }
    # A dataset or model is named by more of its path where its last part would be ambiguous.
    paths = sorted({run[key] for run in found for key in ("dataset", "model") if "/" in run[key]})
    aliases = {path: f"{PurePath(path).name} (own {n})" for n, path in enumerate(paths, 1)}
    cleaned = []
    for run in found:
        reason = run["reason"] and (_cut(run["reason"]) if run["status"] in _OURS else LEFT_OUT)
        outcome = {
            k: run["outcome"][k]
            for k in ("layout", "cuts", "stages", "measurements")
            if k in run["outcome"]
        }
        outcome["environment"] = {
            key: LEFT_OUT if re.search("HOST|ADDR|URL", key) or "/" in str(value) else value
            for key, value in run["outcome"].get("environment", {}).items()
        }
        own: Record = {"reason": reason, "outcome": outcome, "notes": [*map(_cut, run["notes"])]}
        names = {
            "hosts": None,
            "job_id": None,
            "node": nodes.get(run["node"]),
            "study": studies[run["study"]],
        }
        names |= {key: aliases.get(run[key], run[key]) for key in ("dataset", "model")}
        for path in paths if reason else ():
            own["reason"] = own["reason"].replace(path, aliases[path])
        cleaned.append(run | own | names)
    return cleaned


def verdict(found: Record) -> Record:
    is_ours = "error" in found  # otherwise the check itself crashed
    return found if is_ours or not found.get("reason") else found | {"reason": LEFT_OUT}


def study_text(text: str) -> str:
    def plain(value: object) -> object:
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items() if key != "data_dir"}
        if isinstance(value, list):
            return [*map(plain, value)]
        return f"./{PurePath(value).name}" if isinstance(value, str) and "/" in value else value

    values = plain(yaml.safe_load(text))
    return yaml.safe_dump(values, sort_keys=False, default_flow_style=None, allow_unicode=True)


def _cut(text: str) -> str:
    return _FROM_A_PATH_ON.sub("...", text)
