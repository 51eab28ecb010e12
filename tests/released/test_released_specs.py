"""Jobs that 0.1.0 has queued read spec.json when they start, which may be after an upgrade."""

import json

from released_files import unpack_finished

from ddlbench import Study, notebook


def test_every_kind_of_task_is_written_with_the_released_fields(tmp_path):
    finished = unpack_finished(tmp_path)
    notebook.prepare(Study.load(finished / "study.yaml"), tmp_path / "new")
    tasks = json.loads((finished / "plan.json").read_text())["tasks"]
    assert {path.split("/")[0] for path in tasks} == {"runs", "traces", "memory", "profiles"}
    for path in tasks:
        released, new = (
            json.loads((folder / path / "spec.json").read_text())
            for folder in (finished, tmp_path / "new")
        )
        assert new.keys() == released.keys()
        for part in ("config", "data", "model"):
            assert new[part].keys() == released[part].keys()
        for field in ("kind", "config", "processes", "seed", "partition", "layers", "rows"):
            assert new[field] == released[field]
