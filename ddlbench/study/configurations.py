"""A study's distinct configurations, each with its prepared data. No model is built here."""

import math
from dataclasses import dataclass, replace
from pathlib import Path

from ddlbench.core import options, paths
from ddlbench.core.config import Config
from ddlbench.core.data import Code, Data, Model
from ddlbench.core.errors import InputError
from ddlbench.study import defaults, scripts, weight_files
from ddlbench.study.expansion import Combination, combinations
from ddlbench.study.identity import short_names
from ddlbench.study.parameters import Study
from ddlbench.study.refusals import too_few_samples
from ddlbench.study.sites import Site
from ddlbench.study.subjects import Choice, Subjects

_MOST_VALUES_STORED = 2**26


@dataclass(frozen=True)
class PreparedConfig:
    """A script and a test of collectives have no data and no model."""

    config: Config
    data: Data | None = None
    model: Model | None = None
    #: The keys that they come from.
    choice: Choice | None = None
    #: Why they do not fit, if that is known already.
    misfit: str | None = None
    script: Code | None = None


def data_dir_of(study: Study, site: Site) -> Path:
    return paths.absolute(study.data_dir or site.data_dir or "data")


def configurations(
    study: Study, site: Site, folder: Path | None, earlier: Path | None = None
) -> list[PreparedConfig]:
    """With a study folder, data is downloaded and prepared in it. Without, nothing is written."""
    script = scripts.code_of(study) if study.script else None
    subjects = Subjects(study, data_dir_of(study, site), folder, earlier)
    dataset_names = short_names(study.datasets, "datasets", earlier or folder)
    by_id = {}
    for keys in combinations(study):
        if keys[options.PHASE] == options.COLLECTIVES:
            config = defaults.configure_collectives(keys, site, study)
            by_id[config.id] = PreparedConfig(config)
            continue
        if script and keys.description.is_script:
            config = scripts.configure(keys, site, study, script)
            by_id[config.id] = PreparedConfig(config, script=script)
            continue
        choice = _choice(keys)
        subject = subjects.of(choice)
        data, model = subject.data, subject.model
        if options.WEIGHTS in keys:
            weights = weight_files.weights_of(keys[options.WEIGHTS], model.name)
            model = replace(model, weights=weights)
        config = defaults.configure(keys, site, dataset_names[choice.dataset], data, model)
        by_id[config.id] = PreparedConfig(config, data, model, choice, subject.misfit)
    return list(by_id.values())


def _choice(keys: Combination) -> Choice:
    return Choice(
        model=keys[options.MODELS],
        dataset=keys[options.DATASETS],
        synthetic=defaults.synthetic_kind(keys),
        sequence_length=keys.values.get(options.SEQUENCE_LENGTH.name),
        pretrained=keys.values.get(options.PRETRAINED.name),
        lora=keys.values.get(options.LORA.name),
    )


def with_samples(prepared: PreparedConfig, study: Study, site: Site, scratch: Path) -> Data:
    """For a plan that has no folder: a small dataset stored in `scratch`, for a rehearsal."""
    data, choice = prepared.data, prepared.choice
    assert data and choice
    is_at_hand = choice.dataset == "mnist-5k" or Path(choice.dataset).exists()
    is_small = data.train * math.prod(data.shape) <= _MOST_VALUES_STORED
    if prepared.config.synthetic or data.kind != "arrays" or not (is_at_hand and is_small):
        return data
    return Subjects(study, data_dir_of(study, site), scratch).of(choice).data


def check_batch_sizes(everything: list[PreparedConfig]) -> None:
    """A dataset that is too small for even the smallest batch is a mistake in the study."""
    smallest: dict[str, tuple[int, Data]] = {}
    for each in everything:
        label, batch = each.config.data_label, each.config.global_batch
        if each.data and (label not in smallest or batch < smallest[label][0]):
            smallest[label] = batch, each.data
    for label, (batch, data) in smallest.items():
        if data.train < batch:
            raise InputError(f"{too_few_samples(label, data, batch)}; lower batch_size")
