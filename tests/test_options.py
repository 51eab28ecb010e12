"""A key that is declared in core/options.py needs no other list to know of it."""

import subprocess
import sys

import pytest
from helpers import ROOT

from ddlbench.app.support import keys_in_markdown
from ddlbench.core.mesh import Mesh

WITH_A_NEW_KEY = """
import sys
from ddlbench.core import options

SMOOTHING = options._declare(
    "label_smoothing", options.decimal_number(at_least=0), "", role=options.Role.WORKLOAD
)
from ddlbench import Study, load_results, notebook

keys = {"synthetic": True, "device": "cpu", "repeats": 1}
(plain,) = notebook.prepare(Study(**keys), "plain").runs
swept = notebook.prepare(Study(**keys, label_smoothing="0.1, 0.2"), "swept").runs
assert [task.config.value_of(SMOOTHING) for task in swept] == [0.1, 0.2]
assert list(load_results("swept").label_smoothing) == [0.1, 0.2]
print(plain.config.id, len({plain.config.id, *(task.config.id for task in swept)}))
"""


@pytest.mark.slow
def test_a_new_key_multiplies_runs_and_leaves_other_ids_alone(tmp_path):
    command = [sys.executable, "-c", WITH_A_NEW_KEY]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    # The id is the one that version 0.1.0 gives the study without the key.
    assert done.stdout.split() == ["65f5c6d2d16e", "3"], done.stderr


def test_the_manual_has_every_key():
    assert keys_in_markdown() in (ROOT / "docs" / "studies.md").read_text()


def test_a_mesh_places_ranks_by_stage_then_replica_then_tensor_slice():
    mesh = Mesh([2, 1], [3], tensor=2)
    places = [(p.stage, p.replica, p.tensor_slice) for p in map(mesh.position, range(mesh.size))]
    assert places == [(0, 0, 0), (0, 0, 1), (0, 1, 0), (0, 1, 1), (1, 0, 0), (1, 0, 1)]
    assert mesh.replica_groups() == [[0, 2], [1, 3], [4], [5]]
    assert mesh.tensor_groups() == [[0, 1], [2, 3], [4, 5]]
    # Both slices of a replica read the same samples, and each sends to its own slice.
    assert mesh.share(2).samples(5) == mesh.share(3).samples(5) == [range(3, 5)]
    assert mesh.routes(5, 0, 5) == [(1, slice(0, 3)), (3, slice(3, 5))]


def test_shards_repeat_from_one_group_of_replicas_to_the_next():
    assert [Mesh([4], shards=2).position(rank).shard for rank in range(4)] == [0, 1, 0, 1]
