"""Saving a trained model as one state dict, however it was cut, sharded or sliced."""

from pathlib import Path
from typing import Any

import torch

from ddlbench.implementations.base import Trainer


def save(trainer: Trainer, task_folder: Path) -> None:
    """Write weights.pt. All ranks must call this together, because shards have to be gathered."""
    setup = trainer.setup
    stage_files = [task_folder / f".stage{stage}.pt" for stage in range(setup.mesh.stages)]
    writes = setup.position.replica == 0 and setup.speaks_for_replica
    states = trainer.states_to_save(is_wanted=writes)
    if writes:
        for stage, state in states.items():
            torch.save(state, stage_files[stage])
    del states
    setup.world.barrier()
    if setup.world.rank > 0:
        return

    # The uncut model gives the order of the entries, and those that no stage uses.
    whole = setup.model.state_dict()
    for stage_file in stage_files:
        whole.update(torch.load(stage_file, map_location="cpu", weights_only=False))
        stage_file.unlink()
    # It gets its name only when it is complete.
    unfinished = task_folder / ".weights.pt"
    torch.save({name: _portable(value) for name, value in whole.items()}, unfinished)
    unfinished.replace(task_folder / "weights.pt")


def _portable(value: Any) -> Any:
    """A module's extra state need not be a tensor."""
    return value.cpu().contiguous() if isinstance(value, torch.Tensor) else value
