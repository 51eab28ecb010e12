"""What planning has to know of a Hugging Face or timm model before it can prepare its data.

A study folder keeps each card. So the study stays with the revision that it began with, and
running it again needs neither the hub nor torch.
"""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from ddlbench.core import records
from ddlbench.core.errors import InputError, one_line, unknown
from ddlbench.core.options import CAUSAL_LM, CLASSIFICATION, SEQ2SEQ
from ddlbench.workloads.catalog import HUB_PREFIX, TIMM_PREFIX
from ddlbench.workloads.sources import hub, store
from ddlbench.workloads.sources.hub import Repository


@dataclass(frozen=True, kw_only=True)
class ModelCard:
    library: str
    name: str
    #: For timm it holds only the weights, and it is None unless those are wanted.
    repository: Repository | None
    #: What it can be given a head for. The first is what it was made for.
    objectives: list[str] = field(default_factory=lambda: [CLASSIFICATION])
    runs_own_code: bool = False
    #: These are for a model of text.
    vocabulary: int | None = None
    max_length: int | None = None
    padding_id: int = 0
    classes: int = 2
    #: These are for a model of images. It has a size only if it takes no other.
    channels: int | None = None
    image_size: list[int] | None = None
    mean: list[float] | None = None
    std: list[float] | None = None

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        repository = record["repository"] and Repository(**record["repository"])
        values: dict[str, Any] = record | {"repository": repository}
        return cls(**values)

    @property
    def has_weights(self) -> bool:
        return self.repository is not None and bool(self.repository.weight_files)


def of_model(
    entry: str, wants_weights: bool, trusts_code: bool, study: Path | None, earlier: Path | None
) -> ModelCard:
    """It is stored in the folder `study`, if there is one. `earlier` is only read."""
    if entry.startswith(TIMM_PREFIX):
        require("timm", entry)
        name = entry.removeprefix(TIMM_PREFIX)
        key = [entry, wants_weights]
        return _once(key, study, earlier, lambda pinned: _of_timm(name, wants_weights, pinned))
    require("transformers", entry)

    def read(pinned: str | None) -> ModelCard:
        return _of_transformers(hub.locate(entry, "config.json", trusts_code, pinned), trusts_code)

    return _once([entry, trusts_code, _signature(entry)], study, earlier, read)


def of_tokenizer(
    entry: str, trusts_code: bool, study: Path | None, earlier: Path | None
) -> Repository:
    require("transformers", f"tokenizer {entry}")

    def read(pinned: str | None) -> ModelCard:
        repository = hub.locate(entry, "tokenizer_config.json", trusts_code, pinned)
        if not repository.has_tokenizer:
            raise InputError(f"tokenizer: {entry} has no tokenizer.json, and no vocabulary")
        return ModelCard(library="transformers", name=repository.name, repository=repository)

    card = _once(["tokenizer", entry, trusts_code, _signature(entry)], study, earlier, read)
    assert card.repository is not None
    return card.repository


def require(package: str, subject: str) -> None:
    """Each of these packages has an extra of its own name."""
    if not find_spec(package):
        raise InputError(f"{subject} needs {package}; run pip install 'ddlbench[{package}]'")


def _signature(entry: str) -> object:
    if entry.startswith(HUB_PREFIX):
        return None
    return [store.signature(file) for file in sorted(Path(entry).iterdir()) if file.is_file()]


def _once(
    key: store.Key,
    study: Path | None,
    earlier: Path | None,
    read: Callable[[str | None], ModelCard],
) -> ModelCard:
    """If its files have left the cache, `read` is given the revision to fetch again."""
    location = f"data/model-{records.digest(list(key))}.json"
    folder = study or earlier
    pinned = None
    if folder and (record := records.read(folder / location)):
        card = ModelCard.from_record(record["card"])
        if card.repository is None or card.repository.has(card.repository.small_files):
            return card
        pinned = card.repository.revision
    card = read(pinned)
    if study:
        records.write(study / location, {"card": records.plain(card)})
    return card


def _of_timm(name: str, wants_weights: bool, pinned: str | None) -> ModelCard:
    import timm

    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        raise InputError(unknown("timm model", architecture, timm.list_models()))
    try:
        published = timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        tags = timm.list_pretrained(f"{architecture}.*")
        raise InputError(unknown("timm model", name, [architecture, *tags])) from None
    repository = None
    if published and published.hf_hub_id and wants_weights:
        try:
            repository = hub.locate(HUB_PREFIX + published.hf_hub_id, "config.json", False, pinned)
        except InputError as error:
            raise InputError(f"{error}. With pretrained: false, {name} needs no download") from None
    published = published or timm.models.PretrainedCfg()
    channels, *size = published.input_size
    return ModelCard(
        library="timm",
        name=name,
        repository=repository,
        channels=channels,
        image_size=size if published.fixed_input_size else None,
        mean=list(published.mean),
        std=list(published.std),
    )


def _of_transformers(repository: Repository, trusts_code: bool) -> ModelCard:
    name = repository.name
    settings = _json(repository, "config.json")
    if "architecture" in settings and "pretrained_cfg" in settings:
        raise InputError(f"{name} is a timm model; name it {TIMM_PREFIX}{Path(name).name}")
    if "quantization_config" in settings:
        raise InputError(f"{name} is quantised, so it cannot be trained; name the original model")

    import transformers

    own_classes = settings.get("auto_map") or {}
    is_known = settings.get("model_type") in transformers.CONFIG_MAPPING
    if own_classes and not is_known and not trusts_code:
        raise InputError(
            f"{name} is defined by Python code of its own, which has not been run. Read that code, "
            "and if you trust it, set trust_remote_code: true"
        )
    runs_own_code = bool(own_classes) and trusts_code
    try:
        config = transformers.AutoConfig.from_pretrained(
            repository.folder, local_files_only=True, trust_remote_code=runs_own_code
        )
    except Exception as error:
        version = transformers.__version__
        raise InputError(
            f"transformers {version} cannot read the config.json of {name}: {one_line(error)}"
        ) from None
    objectives = _objectives(config, set(own_classes) if runs_own_code else set())
    if not objectives:
        raise InputError(
            f"{name} is a {config.model_type} model, which is no language model, classifier or "
            "sequence-to-sequence model; build it in a factory of your own"
        )
    return ModelCard(
        library="transformers",
        name=name,
        repository=repository,
        objectives=objectives,
        runs_own_code=runs_own_code,
        **_of_text(config.get_text_config()) or _of_images(config, repository),
    )


def _json(repository: Repository, file: str) -> dict[str, Any]:
    if file not in repository.small_files:
        return {}
    try:
        return dict(json.loads(Path(repository.folder, file).read_text(encoding="utf-8")))
    except (TypeError, ValueError) as error:
        raise InputError(f"the {file} of {repository.name} is not JSON: {error}") from None


def _objectives(config: Any, own_classes: set[str]) -> list[str]:
    from transformers.models.auto import modeling_auto as auto

    def has(kind: str, known: Any) -> bool:
        return f"AutoModelFor{kind}" in own_classes or config.model_type in known

    # BERT has a class for language modelling too, but unless it is a decoder it sees the future.
    is_encoder = has("MaskedLM", auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES) and not getattr(
        config, "is_decoder", False
    )
    is_causal = not is_encoder and not config.is_encoder_decoder
    offered = {
        CAUSAL_LM: is_causal and has("CausalLM", auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
        SEQ2SEQ: has("Seq2SeqLM", auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
        CLASSIFICATION: (
            has("SequenceClassification", auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES)
            or has("ImageClassification", auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES)
        ),
    }
    is_classifier = any("Classification" in it for it in config.architectures or [])
    objectives = [objective for objective, is_offered in offered.items() if is_offered]
    return sorted(objectives, key=lambda it: not (is_classifier and it == CLASSIFICATION))


def _of_text(config: Any) -> dict[str, Any]:
    if not getattr(config, "vocab_size", None):
        return {}
    positions = getattr(config, "max_position_embeddings", None)
    if positions and not getattr(config, "auto_map", None):
        positions -= _unusable_positions(config)
    special = [getattr(config, name, None) for name in ("pad_token_id", "eos_token_id")]
    padding = [it for it in special if isinstance(it, int) and 0 <= it < config.vocab_size]
    return {
        "vocabulary": config.vocab_size,
        "max_length": positions if positions and positions > 0 else None,
        "padding_id": padding[0] if padding else 0,
        "classes": max(config.num_labels, 2),
    }


def _unusable_positions(config: Any) -> int:
    """RoBERTa and its kin count their positions from after the id of their padding."""
    import torch
    import transformers

    if type(config) not in transformers.MODEL_FOR_MASKED_LM_MAPPING:
        return 0
    with torch.device("meta"):
        embeddings = getattr(transformers.AutoModel.from_config(config), "embeddings", None)
    padding_id = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return 0 if padding_id is None else padding_id + 1


def _of_images(config: Any, repository: Repository) -> dict[str, Any]:
    config = getattr(config, "vision_config", config)
    channels = getattr(config, "num_channels", 3)
    size = getattr(config, "image_size", None)
    processor = _json(repository, "preprocessor_config.json")
    mean, std = processor.get("image_mean"), processor.get("image_std")
    if not processor.get("do_normalize", True):
        mean, std = 0.0, 1.0
    return {
        "channels": channels,
        "image_size": [size, size] if isinstance(size, int) else size and list(size),
        "mean": [mean] * channels if isinstance(mean, int | float) else mean,
        "std": [std] * channels if isinstance(std, int | float) else std,
    }
