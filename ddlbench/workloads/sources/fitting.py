"""Fitting prepared data to the Hugging Face or timm model that is to be given it."""

from dataclasses import replace

from ddlbench.core import records
from ddlbench.core.data import BLEU, Data, Encoding, ImageInput
from ddlbench.core.errors import Unsupported
from ddlbench.core.options import CAUSAL_LM, CLASSIFICATION, REGRESSION, SEQ2SEQ
from ddlbench.workloads.catalog import HUGGING_FACE_SEQUENCE_LENGTH, SYNTHETIC_SENTENCE_LENGTH
from ddlbench.workloads.sources.model_cards import ModelCard

_NEEDS = {
    CAUSAL_LM: "plain text",
    SEQ2SEQ: "parallel text files or a table of pairs of texts",
    CLASSIFICATION: "samples with labels",
}


def fitted(
    data: Data, card: ModelCard, is_pretrained: bool, is_synthetic: bool, objective: str | None
) -> Data:
    """`objective` is the study's. A dataset factory's samples stay as they are."""
    if data.kind == "factory":
        return data
    if card.vocabulary and data.is_text:
        if is_synthetic:
            data = _synthetic_text(data, card, objective or card.objectives[0])
        return _padded_text(data, card) if data.vocabulary else data
    if card.channels and len(data.shape) == 3:
        return _images(data, card, is_pretrained)
    return data


def as_sentence_pairs(data: Data, subwords: int) -> Data:
    """Synthetic tokens as a built-in translation model takes them."""
    return replace(
        data.in_sequences(SYNTHETIC_SENTENCE_LENGTH),
        kind="noise",
        label_shape=[SYNTHETIC_SENTENCE_LENGTH],
        classes=subwords,
        vocabulary=subwords,
        encoding=Encoding(),
        metric=BLEU,
        higher_is_better=True,
        fingerprint=records.digest([data.fingerprint, subwords, BLEU]),
    )


def objective_of(data: Data, card: ModelCard, asked: str | None) -> str:
    if data.kind == "factory":
        return asked or card.objectives[0]
    return data.objective


def check(data: Data, card: ModelCard, objective: str) -> None:
    """Raises `Unsupported` if the model has no head for this data, or is for another kind."""
    if data.kind != "factory":
        if card.vocabulary and not data.is_text:
            raise Unsupported(f"{card.name} takes text")
        if card.channels and len(data.shape) != 3:
            raise Unsupported(f"{card.name} takes images")
    if (CLASSIFICATION if objective == REGRESSION else objective) not in card.objectives:
        needs = " or ".join(f"{_NEEDS[it]} ({it})" for it in card.objectives)
        raise Unsupported(f"{card.name} has no head for {objective}; it needs {needs}")


def default_length(card: ModelCard) -> int:
    return min(HUGGING_FACE_SEQUENCE_LENGTH, card.max_length or HUGGING_FACE_SEQUENCE_LENGTH)


def _padded_text(data: Data, card: ModelCard) -> Data:
    longest = card.max_length or max(*data.shape, *data.label_shape, 1)
    label_shape = [min(data.label_shape[0], longest)] if data.has_target_texts else data.label_shape
    return replace(
        data,
        shape=[min(data.shape[0], longest)],
        label_shape=label_shape,
        encoding=data.encoding or Encoding(padding_id=card.padding_id),
    )


def _synthetic_text(data: Data, card: ModelCard, objective: str) -> Data:
    """Random tokens come from the model's own vocabulary, and in the form that it needs."""
    assert card.vocabulary is not None
    length = default_length(card)
    if data.kind == "tokens" and objective != CAUSAL_LM:
        data = replace(data.in_sequences(length), kind="noise", vocabulary=card.vocabulary)
        if objective == SEQ2SEQ:
            data = replace(data, label_shape=[length])
        else:
            data = replace(data, classes=card.classes, metric="accuracy", higher_is_better=True)
    return replace(
        data,
        classes=card.vocabulary if data.predicts_tokens else data.classes,
        vocabulary=data.vocabulary and card.vocabulary,
        fingerprint=records.digest([data.fingerprint, card.vocabulary, data.metric]),
    )


def _images(data: Data, card: ModelCard, is_pretrained: bool) -> Data:
    """A pretrained model gets its own normalisation. timm can adapt to any number of channels."""
    channels, *size = data.shape
    if channels == 1 and (is_pretrained or card.library == "transformers"):
        channels = card.channels or channels
    shape = [channels, *(card.image_size or size)]
    mean, std = data.mean, data.std
    notes = []
    if is_pretrained and mean and card.mean and len(card.mean) == channels:
        mean, std = card.mean, card.std
        notes.append(f"pixels are normalised as {card.name} expects")
    if shape != data.shape:
        before, after = ("x".join(map(str, sizes)) for sizes in (data.shape, shape))
        notes.append(f"images of {before} are given to {card.name} as {after}")
    if not notes:
        return data
    image_input = ImageInput(shape=shape, mean=mean, std=std)
    return replace(data, image_input=image_input, notes=[*data.notes, *notes])
