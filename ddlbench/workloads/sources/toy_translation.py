"""A generated pair of languages, which a tiny model learns to translate within a minute.

A sentence is some phrases of an adjective and a noun. Its translation has another word for each,
and puts the noun first. So a model has to learn both a dictionary and a word order.
"""

import random
from itertools import product

from ddlbench.workloads.catalog import DATASETS, TOY_TRANSLATION
from ddlbench.workloads.sources import sentence_pairs
from ddlbench.workloads.sources.contents import Contents, TextRequest
from ddlbench.workloads.sources.sentence_pairs import Pair

_SOURCE_WORDS = ["".join(letters) for letters in product("bdgkl", "aeio", "mn")]
_TARGET_WORDS = ["".join(letters) for letters in product("uy", "fprst", "aeio")]
_MOST_PHRASES = 4


def read(request: TextRequest) -> Contents:
    size = DATASETS[TOY_TRANSLATION]
    generator = random.Random(0)
    pairs: dict[Pair, None] = {}  # No held-out sentence is also trained on.
    while len(pairs) < size.train + size.held_out:
        pairs[_pair(generator)] = None
    # Short sentences run out as the pairs are drawn, so the held-out ones come from all over.
    stride = len(pairs) // size.held_out
    held_out = list(pairs)[::stride][: size.held_out]
    for pair in held_out:
        del pairs[pair]
    notes = ["it is generated, and its BLEU says nothing about real languages"]
    return sentence_pairs.read(TOY_TRANSLATION, pairs.keys, held_out, request, notes)


def _pair(generator: random.Random) -> Pair:
    def below(limit: int) -> int:
        return int(generator.random() * limit)  # Only `random` is the same in every Python.

    adjectives = len(_SOURCE_WORDS) // 2
    source, target = [], []
    for _ in range(2 + below(_MOST_PHRASES - 1)):
        adjective, noun = below(adjectives), adjectives + below(adjectives)
        source += [_SOURCE_WORDS[adjective], _SOURCE_WORDS[noun]]
        target += [_TARGET_WORDS[noun], _TARGET_WORDS[adjective]]
    return " ".join(source) + ".", " ".join(target) + "."
