"""Greedy decoding. Each token is chosen from the source and the tokens chosen before it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ddlbench.core.behaviour import PADDING_LABEL
from ddlbench.workloads import outputs
from ddlbench.workloads.catalog import LONGEST_TRANSLATION
from ddlbench.workloads.models import device_of
from ddlbench.workloads.translation.translator import START, Cache, Translator
from ddlbench.workloads.workload import Workload

#: Given each translation's newest token, or at first None, it returns the logits of the next.
_Step = Callable[[Tensor | None], Tensor]
#: The most source tokens, padding included, that are translated at once.
_GROUP_TOKENS = 1024


def groups(lengths: Sequence[int]) -> list[list[int]]:
    """The places of the sentences, in groups of similar length. Empty ones are left out.

    Rounding depends on a sentence's group, so the groups must not depend on the workers.
    """
    grouped: list[list[int]] = []
    for place in sorted(range(len(lengths)), key=lengths.__getitem__):
        if not lengths[place]:
            continue
        if not grouped or (len(grouped[-1]) + 1) * lengths[place] > _GROUP_TOKENS:
            grouped.append([])
        grouped[-1].append(place)
    return grouped


@torch.no_grad()
def translate(
    workload: Workload, module: nn.Module, sources: list[list[int]], end: int
) -> list[list[int]]:
    """The tokens of each translation, without the token `end`. `module` is the whole model."""
    data, device = workload.data, device_of(module)
    assert data.encoding is not None
    longest = _longest(workload)
    rows = [torch.tensor([*source[:-1][: longest - 1], source[-1]]) for source in sources]
    ids = pad_sequence(rows, batch_first=True, padding_value=data.encoding.padding_id).to(device)
    mask = pad_sequence([torch.ones_like(row) for row in rows], batch_first=True).to(device)
    # A model that has learnt little may never end a sentence.
    limits = [min(max(2 * len(row) + 10, *data.label_shape), longest) for row in rows]

    step = _steps_of(workload, module, ids, mask, end)
    translations: list[list[int]] = [[] for _ in sources]
    unfinished = set(range(len(sources)))
    newest = None
    while unfinished:
        # A library's model may have more logits than its tokenizer has tokens.
        newest = step(newest)[:, : data.vocabulary].argmax(dim=1, keepdim=True)
        tokens = newest.flatten().tolist()
        for place in list(unfinished):
            if tokens[place] != end:
                translations[place].append(tokens[place])
            if tokens[place] == end or len(translations[place]) == limits[place]:
                unfinished.remove(place)
    return translations


def _longest(workload: Workload) -> int:
    """The most tokens in a source or a translation. A user's model was built for one length."""
    model = workload.model
    if model.code:
        return workload.data.shape[0]
    positions = model.library and model.library.max_length
    return min(positions or LONGEST_TRANSLATION, LONGEST_TRANSLATION)


def _steps_of(workload: Workload, module: nn.Module, ids: Tensor, mask: Tensor, end: int) -> _Step:
    if isinstance(module, Translator):
        return _of_built_in(module, ids, mask.bool())
    if workload.model.library:
        return _of_hugging_face(module, ids, mask, end)
    return _of_any(workload, module, ids, mask, end)


def _of_built_in(module: Translator, ids: Tensor, is_token: Tensor) -> _Step:
    memory = module.encode(ids, is_token)
    cache: Cache = {}

    def step(newest: Tensor | None) -> Tensor:
        previous = ids.new_full((len(ids), 1), START) if newest is None else newest
        return module.decode(previous, memory, is_token, cache)[:, -1]

    return step


def _of_hugging_face(module: Any, ids: Tensor, mask: Tensor, end: int) -> _Step:
    """`generate` would also apply the repository's settings, such as bans on repeated words."""
    memory = module.get_encoder()(input_ids=ids, attention_mask=mask)
    cache = None
    # transformers has renamed it.
    name = "cache" if "cache" in inspect.signature(module.forward).parameters else "past_key_values"
    if hasattr(module, "prepare_decoder_input_ids_from_labels"):
        start = module.prepare_decoder_input_ids_from_labels(ids.new_full((len(ids), 1), end))
    else:
        start = ids.new_full((len(ids), 1), module.config.decoder_start_token_id)

    def step(newest: Tensor | None) -> Tensor:
        nonlocal cache
        output = module(
            encoder_outputs=memory,
            attention_mask=mask,
            decoder_input_ids=start if newest is None else newest,
            use_cache=True,
            **{name: cache},
        )
        cache = output.get("cache", output.get("past_key_values"))
        if cache is None:
            raise RuntimeError(f"{type(module).__name__} has no cache, which decoding needs")
        return output.logits[:, -1]

    return step


def _of_any(workload: Workload, module: nn.Module, ids: Tensor, mask: Tensor, end: int) -> _Step:
    """The model is called as in training, with its own translation so far as the labels."""
    data = workload.data
    assert data.encoding is not None
    padding = (0, data.shape[0] - ids.shape[1])
    labels = ids.new_full((len(ids), *data.label_shape), PADDING_LABEL)
    inputs = {
        "input_ids": nn.functional.pad(ids, padding, value=data.encoding.padding_id),
        "attention_mask": nn.functional.pad(mask, padding),
        "labels": labels,
    }
    place = 0

    def step(newest: Tensor | None) -> Tensor:
        nonlocal place
        if newest is not None:
            labels[:, place] = newest[:, 0]
            place += 1
        labels[:, place] = end  # A model may mask the places whose label is padding.
        logits = outputs.predictions(workload.metric.argument(workload.forward(module, inputs)))
        if logits is None:
            raise RuntimeError(f"{workload.model.name} returns no logits, which decoding needs")
        return logits[:, place]

    return step
