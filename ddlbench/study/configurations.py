"""A study's distinct configurations, each with its prepared data. No model is built here."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from ddlbench.core import options
from ddlbench.core.config import Config
from ddlbench.core.data import Data, Model
from ddlbench.core.errors import InputError
from ddlbench.study import defaults
from ddlbench.study.expansion import combinations
from ddlbench.study.parameters import Study
from ddlbench.study.refusals import too_few_samples
from ddlbench.study.sites import Site
from ddlbench.workloads import channels, usercode
from ddlbench.workloads.catalog import DATASETS, SEQUENCE_LENGTH
from ddlbench.workloads.sources.prepare import prepare


@dataclass(frozen=True)
class PreparedConfig:
    """A test of collectives has no data and no model."""

    config: Config
    data: Data | None = None
    model: Model | None = None


def models_of(study: Study) -> dict[str, Model]:
    """By the entry in `models`."""
    return {
        entry: Model(name, usercode.locate(entry) if ":" in entry else None)
        for entry, name in _short_names(study.models).items()
    }


def data_dir_of(study: Study, site: Site) -> Path:
    return Path(study.data_dir or site.data_dir or "data").resolve()


def configurations(study: Study, site: Site, folder: Path | None) -> list[PreparedConfig]:
    """With a study folder, data is downloaded and prepared in it. Without, nothing is written."""
    models = models_of(study)
    dataset_names = _short_names(study.datasets)

    @cache
    def prepared(entry: str, synthetic: str | None) -> Data:
        return prepare(
            entry, synthetic, data_dir_of(study, site), folder, study.columns, study.objective
        )

    @cache
    def prepared_for(model_entry: str, entry: str, synthetic: str | None) -> Data:
        return channels.arranged_for(models[model_entry], prepared(entry, synthetic))

    by_id = {}
    for keys in combinations(study):
        if keys[options.PHASE] == options.COLLECTIVES:
            config = defaults.configure_collectives(keys, site, study)
            by_id[config.id] = PreparedConfig(config)
            continue
        entry = keys[options.DATASETS]
        data = prepared_for(keys[options.MODELS], entry, defaults.synthetic_kind(keys))
        data = at_length(data, keys.values.get(options.SEQUENCE_LENGTH.name))
        model = models[keys[options.MODELS]]
        config = defaults.configure(keys, site, dataset_names[entry], data, model)
        by_id[config.id] = PreparedConfig(config, data, model)
    _check_batch_sizes(list(by_id.values()))
    return list(by_id.values())


def at_length(data: Data, length: int | None) -> Data:
    """Text in sequences of this length, or of its default length. Other data is unchanged."""
    if data.kind == "tokens":
        return data.in_sequences(length or SEQUENCE_LENGTH)
    return replace(data, shape=[length]) if data.vocabulary and length else data


def _check_batch_sizes(everything: list[PreparedConfig]) -> None:
    """A dataset that is too small for even the smallest batch is a mistake in the study."""
    smallest: dict[str, tuple[int, Data]] = {}
    for each in everything:
        label, batch = each.config.data_label, each.config.global_batch
        if each.data and (label not in smallest or batch < smallest[label][0]):
            smallest[label] = batch, each.data
    for label, (batch, data) in smallest.items():
        if data.train < batch:
            raise InputError(f"{too_few_samples(label, data, batch)}; lower batch_size")


def _short_names(entries: list[str]) -> dict[str, str]:
    """The last part of each path, or as many parts as are needed to tell it from the others."""
    longest = max(len(Path(entry).parts) for entry in entries)
    names: dict[str, str] = {}
    for length in range(1, longest + 1):
        tails = {entry: str(Path(*Path(entry).parts[-length:])) for entry in entries}
        counts = Counter(tails.values())
        for entry, tail in tails.items():
            # A user's folder called mnist must not be taken for the published dataset.
            if counts[tail] == 1 and (tail == entry or tail not in DATASETS):
                names.setdefault(entry, tail)
    return names
