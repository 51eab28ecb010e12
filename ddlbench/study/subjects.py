"""What a run is about: its model, and its data in the form that this model takes."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from ddlbench.core.data import Data, LibraryModel, Model
from ddlbench.core.errors import InputError, Unsupported
from ddlbench.core.options import SEQ2SEQ, WORDS
from ddlbench.study.identity import short_names
from ddlbench.study.names import is_factory
from ddlbench.study.parameters import Study
from ddlbench.workloads import channels, usercode
from ddlbench.workloads.catalog import (
    BUILT_IN_MODELS,
    DATASETS,
    HUB_PREFIX,
    LANGUAGE_MODELS,
    SEQUENCE_LENGTH,
    TIMM_PREFIX,
    TRANSLATORS,
)
from ddlbench.workloads.sources import fitting, model_cards
from ddlbench.workloads.sources.contents import TextRequest
from ddlbench.workloads.sources.model_cards import ModelCard
from ddlbench.workloads.sources.prepare import prepare


@dataclass(frozen=True, kw_only=True)
class Choice:
    """The values of the keys that decide the model and the data."""

    model: str
    dataset: str
    synthetic: str | None = None
    sequence_length: int | None = None
    pretrained: bool | None = None
    lora: int | None = None


@dataclass(frozen=True)
class Subject:
    model: Model
    data: Data
    #: Why this model cannot be given this data, if that is plain without building it.
    misfit: str | None = None


def models_of(study: Study, earlier: Path | None = None) -> dict[str, Model]:
    """By the entry in `models`. Those that the folder `earlier` has keep their names."""
    return {
        entry: Model(name, usercode.locate(entry) if is_factory(entry) else None)
        for entry, name in short_names(study.models, "models", earlier).items()
    }


class Subjects:
    """Prepares each model and dataset of a study once.

    With a study folder, data is prepared in it, and weights are downloaded. Without, nothing is
    written there, and only a model's settings and its tokenizer are downloaded.
    """

    def __init__(
        self, study: Study, data_dir: Path, folder: Path | None, earlier: Path | None = None
    ) -> None:
        self.study = study
        self.data_dir = data_dir
        self.folder = folder
        self.earlier = earlier or folder
        self.models = models_of(study, self.earlier)
        self._prepared: dict[str, Data] = {}
        self.of = cache(self._of)
        self._card = cache(self._read_card)

    def takes_text(self, model_entry: str) -> bool:
        card = self._card(model_entry, wants_weights=False)
        return bool(card.vocabulary) if card else model_entry in (*LANGUAGE_MODELS, *TRANSLATORS)

    def _of(self, choice: Choice) -> Subject:
        if choice.lora:
            model_cards.require("peft", "lora")
        model = replace(self.models[choice.model], lora=choice.lora or None)
        card = self._card(choice.model, wants_weights=choice.pretrained is not False)
        if card is None and choice.pretrained:
            raise InputError(
                f"pretrained: {model.name} has no published weights here; that key is for models "
                f"that are named {HUB_PREFIX}NAME or {TIMM_PREFIX}NAME, or by their folder"
            )
        if choice.model in TRANSLATORS:
            return Subject(model, self._sentence_pairs(choice))
        if card is None:
            data = channels.arranged_for(model, self._data(choice, self._text_request(None)))
            return Subject(model, at_length(data, choice.sequence_length, SEQUENCE_LENGTH))

        if choice.pretrained and not card.has_weights:
            raise InputError(f"pretrained: {card.name} has no weights, only a configuration")
        is_pretrained = card.has_weights and choice.pretrained is not False
        data = channels.arranged_for(model, self._data(choice, self._text_request(card)))
        is_synthetic = bool(choice.synthetic)
        data = fitting.fitted(data, card, is_pretrained, is_synthetic, self.study.objective)
        data = at_length(data, choice.sequence_length, fitting.default_length(card))
        objective = fitting.objective_of(data, card, self.study.objective)
        misfit = None
        try:
            fitting.check(data, card, objective)
        except Unsupported as reason:
            misfit = str(reason)
        has_word_ids = data.has_word_ids and not is_synthetic
        if is_pretrained and has_word_ids and not (misfit or self.study.tokenizer):
            raise InputError(
                f"{card.name} has pretrained weights but no tokenizer, and ddlbench's own word ids "
                "would mean nothing to it; set tokenizer to hf://NAME or a folder, or to words"
            )
        fetches = is_pretrained and self.folder is not None and not misfit
        library = _library_model(card, is_pretrained, fetches, objective)
        return Subject(replace(model, library=library), data, misfit)

    def _sentence_pairs(self, choice: Choice) -> Data:
        _, subwords = TRANSLATORS[choice.model]
        request = replace(self._text_request(None), objective=SEQ2SEQ, subwords=subwords)
        data = self._data(choice, request)
        if choice.synthetic and data.kind == "tokens":
            data = fitting.as_sentence_pairs(data, subwords)
        return at_length(data, choice.sequence_length)

    def _read_card(self, entry: str, wants_weights: bool) -> ModelCard | None:
        """None, unless it is a library's model."""
        if entry in BUILT_IN_MODELS or is_factory(entry) or "/" not in entry:
            return None
        if not entry.startswith(TIMM_PREFIX) and not wants_weights:
            return self._card(entry, wants_weights=True)  # Its card is the same either way.
        trusts_code = self.study.trust_remote_code
        return model_cards.of_model(entry, wants_weights, trusts_code, self.folder, self.earlier)

    def _text_request(self, card: ModelCard | None) -> TextRequest:
        study = self.study
        if card and not card.vocabulary:
            return TextRequest()
        tokenizer = None
        if study.tokenizer not in (None, WORDS):
            tokenizer = model_cards.of_tokenizer(
                study.tokenizer, study.trust_remote_code, self.folder, self.earlier
            )
        elif card and card.repository and card.repository.has_tokenizer and not study.tokenizer:
            tokenizer = card.repository
        return TextRequest(
            tokenizer=tokenizer,
            trusts_code=bool(tokenizer) and study.trust_remote_code,
            most_words=card.vocabulary if card and not tokenizer else None,
            objective=card.objectives[0] if card else None,
        )

    def _data(self, choice: Choice, text: TextRequest) -> Data:
        study = self.study
        if choice.dataset in DATASETS and not DATASETS[choice.dataset].is_text:
            text = TextRequest()
        key = repr([choice.dataset, choice.synthetic, text.key])
        if key not in self._prepared:
            self._prepared[key] = prepare(
                choice.dataset,
                choice.synthetic,
                self.data_dir,
                self.folder,
                study.columns,
                study.objective,
                text,
            )
        return self._prepared[key]


def at_length(data: Data, length: int | None, default: int = SEQUENCE_LENGTH) -> Data:
    """Text in sequences of this length, or of its default length. Other data is unchanged."""
    if data.kind == "tokens":
        return data.in_sequences(length or default)
    if not (data.vocabulary and length):
        return data
    if data.is_translation and data.kind == "texts" and length < data.shape[0]:
        note = f"sequence_length {length} is below the default, so training cuts more sentences"
        data = replace(data, notes=[*data.notes, note])
    if data.has_target_texts:
        data = replace(data, label_shape=[length])
    return replace(data, shape=[length])


def _library_model(
    card: ModelCard, is_pretrained: bool, fetches: bool, objective: str
) -> LibraryModel:
    repository = card.repository
    if repository and fetches:
        repository.fetch(repository.weight_files)
    return LibraryModel(
        library=card.library,
        name=card.name,
        folder=repository.folder if repository else None,
        revision=repository.revision if repository else None,
        fingerprint=repository.fingerprint(is_pretrained) if repository else card.name,
        pretrained=is_pretrained,
        files=repository.files(is_pretrained) if repository else [],
        has_weight_files=bool(
            is_pretrained and repository and repository.has(repository.weight_files)
        ),
        objective=objective,
        max_length=card.max_length,
        runs_own_code=card.runs_own_code,
    )
