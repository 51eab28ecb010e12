"""Translating the held-out set, and scoring that with sacrebleu.

Ranks decode for different numbers of steps, so they must not wait for each other in between. Each
therefore puts a whole model together, and translates its share of the sentences alone. The
translations then depend only on the weights, however those were sharded or cut.
"""

import io
import json
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn

from ddlbench.core.errors import Unavailable, one_line
from ddlbench.core.outcomes import CurvePoint
from ddlbench.implementations.base import State, Trainer
from ddlbench.worker import heartbeat
from ddlbench.workloads.translation import decoding, vocabularies
from ddlbench.workloads.translation.references import (
    REFERENCES_FILE,
    TRANSLATIONS_FILE,
    read_lines,
    write_lines,
)
from ddlbench.workloads.userdata import keeping_random_state


class Bleu:
    def __init__(self, trainer: Trainer, study: Path) -> None:
        self.trainer = trainer
        prepared = study / (trainer.setup.data.location or "")
        try:
            from sacrebleu.metrics import BLEU

            self.vocabulary = vocabularies.load(prepared)
        except ImportError as error:
            cause = f"the translation extra is not installed there ({one_line(error)})"
            raise Unavailable(cause) from None
        # `force` only silences a warning about text that looks tokenised.
        self.metric = BLEU(force=True)
        self.references = read_lines(prepared / REFERENCES_FILE)
        ids, edges = (np.load(prepared / f"{name}_test.npy").tolist() for name in ("x", "edges"))
        sources = [ids[start:stop] for start, stop in pairwise(edges)]
        (blank,) = self.vocabulary.ids([""], are_targets=False)
        #: An empty source has an empty translation.
        self.sources: list[list[int]] = [[] if source == blank else source for source in sources]
        #: Those of the last evaluation. Only rank 0 has them.
        self.translations: list[str] = []

    def evaluate(self) -> CurvePoint:
        """All ranks must call this together."""
        world = self.trainer.setup.world
        translated = self._translate_share(self._whole_model())
        point = CurvePoint()
        if world.rank > 0:
            world.send(json.dumps(translated).encode(), receiver=0)
        else:
            for sender in range(1, world.size):
                translated += json.loads(world.receive(sender))
            by_place = dict(translated)
            self.translations = [by_place.get(place, "") for place in range(len(self.references))]
            score = self.metric.corpus_score(self.translations, [self.references]).score
            signature = self.metric.get_signature().format()
            point = CurvePoint(score=score, bleu=score, bleu_signature=signature)
        return world.gather(point)[0]

    def save(self, task_folder: Path) -> None:
        """Rank 0 calls this just before it writes the result, which has the same evaluation's."""
        write_lines(task_folder / TRANSLATIONS_FILE, self.translations)
        write_lines(task_folder / REFERENCES_FILE, self.references)

    def _translate_share(self, module: nn.Module) -> list[tuple[int, str]]:
        """The place and the translation of each of this rank's sentences."""
        world, workload = self.trainer.setup.world, self.trainer.setup.workload
        translated: list[tuple[int, str]] = []
        for places in decoding.groups(list(map(len, self.sources)))[world.rank :: world.size]:
            heartbeat.beat()
            sources = [self.sources[place] for place in places]
            rows = decoding.translate(workload, module, sources, self.vocabulary.end)
            # A tokenizer may have a token for a line break, which would shift all later lines.
            texts = [" ".join(self.vocabulary.text(row).split()) for row in rows]
            translated += zip(places, texts, strict=True)
        return translated

    def _whole_model(self) -> nn.Module:
        setup = self.trainer.setup
        state = self._whole_state()
        with keeping_random_state():
            module = setup.workload.build(seed=0)
        # The uncut model gives the entries that no stage uses.
        module.load_state_dict(module.state_dict() | state, assign=True)
        return module.to(setup.world.device).float().eval()

    def _whole_state(self) -> State:
        """A rank that lacks a stage gets it from the first rank that has it."""
        setup, world = self.trainer.setup, self.trainer.setup.world
        states = self.trainer.states()
        if not setup.speaks_for_replica:
            states = {}
        held = world.gather(list(states))
        for stage in sorted({stage for stages in held for stage in stages}):
            sender = next(rank for rank, stages in enumerate(held) if stage in stages)
            receivers = [rank for rank, stages in enumerate(held) if stage not in stages]
            if world.rank == sender and receivers:
                message = io.BytesIO()
                torch.save(states[stage], message)
                for receiver in receivers:
                    heartbeat.beat()
                    world.send(message.getvalue(), receiver)
            elif world.rank in receivers:
                message = io.BytesIO(world.receive(sender))
                states[stage] = torch.load(message, map_location="cpu", weights_only=True)
        return {name: value for stage in sorted(states) for name, value in states[stage].items()}
