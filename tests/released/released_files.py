"""What the tests of the released interface share.

These tests hold later versions to what ddlbench 0.1.0 (commit cd2f589) did, through its public
interface alone. The expected values, the study folder, the notebooks and the plug-in all come from
that release. If a test fails, a user's file or script has broken: do not record the values again.
"""

import json
import tarfile
from pathlib import Path

import numpy as np

HERE = Path(__file__).parent

# The bytes of this text enter the ids.
NET = """from torch import nn


def factory(input_shape, num_classes):
    return nn.Sequential(
        nn.Linear(input_shape[0], 8), nn.Tanh(), nn.Linear(8, 8), nn.Tanh(),
        nn.Linear(8, num_classes),
    )
"""


def expected(name):
    return json.loads((HERE / "expected" / f"{name}.json").read_text())


def write_own_workload(folder):
    """The data is made by arithmetic, because NumPy's random streams may change."""
    x = (np.arange(80 * 6).reshape(80, 6) ** 2 % 31 / 16 - 1).astype(np.float32)
    y = x[:, :3].argmax(axis=1)
    np.savez(folder / "points.npz", x_train=x[:64], y_train=y[:64], x_test=x[64:], y_test=y[64:])
    (folder / "net.py").write_text(NET)
    return {"models": f"{folder}/net.py:factory", "datasets": f"{folder}/points.npz"}


def unpack_finished(parent):
    with tarfile.open(HERE / "finished.tar.xz") as archive:
        for member in archive:
            path = parent / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(archive.extractfile(member).read())
    return parent / "finished"


def measurements(folder):
    """The bytes of every file that a launch writes. A new launch adds or changes some of them.

    Unsupported runs are left out, since planning writes their outcome each time.
    """
    kinds = ("runs", "traces", "memory", "profiles", "partitions", "verdicts", "jobs")
    files = [path for kind in kinds for path in (folder / kind).rglob("*") if path.is_file()]
    contents = {str(path.relative_to(folder)): path.read_bytes() for path in files}
    return {
        name: content
        for name, content in contents.items()
        if not name.endswith("spec.json") and b'"unsupported"' not in content
    }


def as_rows(table):
    """A DataFrame as JSON would hold it, with None for each blank."""
    return table.astype(object).where(table.notna(), None).to_dict("records")
