"""What planning finds out about a dataset and a model, in the form that a task stores."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

from ddlbench.core import records
from ddlbench.core.behaviour import Calling, Scoring, Traits
from ddlbench.core.mesh import Share
from ddlbench.core.options import CAUSAL_LM, CLASSIFICATION, REGRESSION, SEQ2SEQ

#: An axis that is longer than this is not taken for an image's channels.
MOST_CHANNELS = 4
#: How far loaders read ahead, for each of a worker's threads.
BATCHES_AHEAD_PER_THREAD = 2
#: In a prepared dataset that streams from a folder, this lists the files that jobs read from it.
#: Their relative paths are separated by zero bytes.
SOURCE_FILES = "source_files"
#: The metric of pairs of sentences. It runs from 0 to 100.
BLEU = "BLEU"


@dataclass(frozen=True)
class Code:
    """A user's factory function."""

    #: /path/file.py:factory or package.module:factory.
    reference: str
    #: The folder to import from, or None if the module is installed.
    root: str | None
    #: The digest of its file and of each neighbouring file that it imports, by path.
    files: dict[str, str]
    #: The digests of what else it was seen to read: other files by their path, and environment
    #: variables as $NAME. That of a variable that was not set is None.
    inputs: dict[str, str | None] = field(default_factory=dict)
    #: The installed packages that it imports, by the name of their distribution.
    packages: list[str] = field(default_factory=list)

    @property
    def input_digests(self) -> list[str]:
        """Paths are left out, so that the code can be moved."""
        return sorted(digest for digest in self.inputs.values() if digest)

    @property
    def fingerprint(self) -> str:
        """This covers only its text. study/identity.py adds the rest."""
        function = self.reference.rpartition(":")[2]
        return records.digest([function, sorted(self.files.values())])


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """How texts became ids, if a tokenizer made them or a Hugging Face model is to read them.

    Padded texts are then given to the model as `input_ids` and `attention_mask`.
    """

    #: The tokenizer's name, or None if ddlbench ran none.
    tokenizer: str | None = None
    padding_id: int = 0
    #: Whether each text ends in a special token, which a text that is cut short keeps.
    keeps_last_token: bool = False
    #: Whether the model also gets `token_type_ids`, which tell the two texts of a pair apart.
    has_token_types: bool = False


@dataclass(frozen=True, kw_only=True)
class ImageInput:
    """The form in which a Hugging Face or timm model takes images. They are converted to it."""

    shape: list[int]
    #: These are None if the inputs are floats that are not pixels.
    mean: list[float] | None
    std: list[float] | None


@dataclass(frozen=True, kw_only=True)
class LibraryModel:
    """A model that transformers or timm builds. Jobs read only its folder, and never the hub."""

    #: transformers or timm.
    library: str
    #: Its name on the hub or in timm, or else its folder.
    name: str
    #: Where its configuration and its weights are. A timm model that is not pretrained has none.
    folder: str | None
    #: The commit on the hub that those files are from.
    revision: str | None
    fingerprint: str
    pretrained: bool
    #: The files of the folder that it is made from. Those of its weights come last.
    files: list[str]
    #: Whether the published weights are in the folder. A plan that is only shown fetches none.
    has_weight_files: bool
    #: It decides which head the model gets.
    objective: str
    #: The most tokens that it has positions for.
    max_length: int | None = None
    #: Whether its class is defined by code in its folder, which the study has allowed.
    runs_own_code: bool = False


@dataclass(frozen=True)
class Data:
    """A prepared dataset."""

    #: How its samples are read: arrays, files, noise (random tensors), tokens, texts or factory.
    kind: str
    shape: list[int]
    classes: int
    train: int
    held_out: int
    fingerprint: str
    #: A key of workloads.catalog.RECIPES.
    recipe: str
    #: none, crop or resized_crop.
    augment: str = "none"
    #: These describe pixels in [0, 1]. They are None for data that is not normalised.
    mean: list[float] | None = None
    std: list[float] | None = None
    #: The type of the model's input.
    dtype: str = "float32"
    #: Where its prepared form is, within the study folder.
    location: str | None = None
    #: The folder or archive that it streams from. A relative path starts from `location`.
    source: str | None = None
    code: Code | None = None
    metric: str = "accuracy"
    higher_is_better: bool = True
    notes: list[str] = field(default_factory=list)
    #: The shape of one label: none for a class, and otherwise that of a mask or of the targets.
    label_shape: list[int] = field(default_factory=list)
    #: How many bits its 16-bit images really use, above the value that is read as black.
    bit_depth: int = 16
    black_level: int = 0
    #: The number of token ids, if the inputs are padded texts that have labels.
    vocabulary: int | None = None
    #: Whether these are floats that were saved with their channels last, and are given to the model
    #: with their channels first.
    channels_moved: bool = False
    #: Whether the shapes of a factory's samples differ, or may do so because it has a `collate`.
    is_ragged: bool = False
    #: Whether some of a factory's labels are negative, which marks padding.
    has_padding: bool = False
    #: Where a factory's training set has its rarest labels. A loss may weigh those differently, so
    #: the rehearsal and verification include them.
    rare_samples: list[int] = field(default_factory=list)
    encoding: Encoding | None = None
    image_input: ImageInput | None = None
    #: Whether its files hold token ids that the user has made.
    came_as_ids: bool = False

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        values = _with_code(record)
        if record.get("encoding"):
            values["encoding"] = Encoding(**record["encoding"])
        if record.get("image_input"):
            values["image_input"] = ImageInput(**record["image_input"])
        return cls(**values)

    @property
    def input_shape(self) -> list[int]:
        """The shape of a sample as the model gets it."""
        return self.image_input.shape if self.image_input else self.shape

    @property
    def objective(self) -> str:
        """What its labels are for. A dataset factory may bring a loss for anything else."""
        if self.predicts_tokens:
            return SEQ2SEQ if self.has_target_texts else CAUSAL_LM
        return REGRESSION if self.metric == "rmse" else CLASSIFICATION

    @property
    def is_text(self) -> bool:
        return self.kind == "tokens" or self.vocabulary is not None

    @property
    def is_translation(self) -> bool:
        """Whether it is scored by BLEU. A dataset factory's own metric may have the same name."""
        return self.metric == BLEU and self.kind != "factory"

    @property
    def predicts_tokens(self) -> bool:
        return self.metric == "perplexity" or self.is_translation

    @property
    def has_word_ids(self) -> bool:
        """Whether ddlbench has numbered its words. Such ids mean nothing to a trained model."""
        is_tokenized = self.came_as_ids or (self.encoding and self.encoding.tokenizer)
        return self.is_text and not is_tokenized

    @property
    def has_target_texts(self) -> bool:
        """Whether each label is a text, as for a sequence-to-sequence model."""
        return self.vocabulary is not None and self.predicts_tokens

    @property
    def has_named_inputs(self) -> bool:
        """Whether its inputs are a dict of `input_ids` and `attention_mask`."""
        return self.vocabulary is not None and self.encoding is not None

    def in_sequences(self, length: int) -> "Data":
        """A text cut into sequences that do not overlap. Each token's label is the next token."""
        return replace(
            self, shape=[length], train=self.train // length, held_out=self.held_out // length
        )

    def needs_loaders(self, share: Share) -> bool:
        """Whether reading this share is so much work that loader processes should do it."""
        if self.kind == "factory":
            # A factory's labels come only with their samples. In a loader process, seeding each
            # sample also cannot disturb the model's dropout.
            return share.inputs or share.labels
        return self.kind == "files" and share.inputs

    def read_ahead(self, threads: int) -> int:
        """The batches that a rank's loader processes may have ready before they are asked for.

        It is the same for every implementation, however many loaders the rank has.
        """
        return BATCHES_AHEAD_PER_THREAD * threads if self.needs_loaders(Share()) else 0

    @property
    def is_pixels(self) -> bool:
        return self.mean is not None and len(self.shape) == 3

    @property
    def stored_shape(self) -> list[int]:
        """Pixels are stored channels-last, as decoders give them and convolutions prefer."""
        return [*self.shape[1:], self.shape[0]] if self.is_pixels else self.shape


@dataclass(frozen=True)
class Weights:
    """A file of trained weights, which replace those that a model is built with."""

    file: str
    digest: str


@dataclass(frozen=True)
class Model:
    name: str
    code: Code | None = None
    #: The parameters that the loss never reaches.
    unused: list[str] = field(default_factory=list)
    #: Whether the parameters that the loss reaches may depend on the data.
    dynamic: bool = False
    #: The FLOPs of one sample's forward pass.
    flops: int | None = None
    #: Those of its backward pass, if some weights get no gradient. Otherwise they are by
    #: convention twice those of the forward pass.
    backward_flops: int | None = None
    #: What one sample's forward pass keeps for the backward pass, if that is known.
    activation_bytes: int | None = None
    #: A digest of the modules that a user's factory built, and of their weights' shapes.
    architecture: str | None = None
    calling: Calling = field(default_factory=Calling)
    scoring: Scoring = field(default_factory=Scoring)
    traits: Traits = field(default_factory=Traits)
    library: LibraryModel | None = None
    #: The rank of its LoRA adapters, if it has any.
    lora: int | None = None
    #: Whether pipelines cut it between its blocks. Otherwise they trace it.
    is_cut_by_blocks: bool = False
    weights: Weights | None = None

    @property
    def is_built_in(self) -> bool:
        return self.code is None and self.library is None

    @property
    def is_pretrained(self) -> bool:
        return self.library is not None and self.library.pretrained

    @property
    def fingerprint(self) -> str | None:
        """It is None for a built-in model as it is."""
        source = self.code or self.library
        plain = source.fingerprint if source else None
        return records.digest([plain, self.lora]) if self.lora else plain

    @property
    def packages(self) -> list[str]:
        """The installed packages that building it needs, besides torch and torchvision."""
        packages = list(self.code.packages) if self.code else []
        if self.library:
            packages.append(self.library.library)
        return [*packages, "peft"] if self.lora else packages

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        values = _with_code(record)
        if record.get("library"):
            values["library"] = LibraryModel(**record["library"])
        if record.get("weights"):
            values["weights"] = Weights(**record["weights"])
        values["calling"] = Calling(**record.get("calling", {}))
        values["scoring"] = Scoring(**record.get("scoring", {}))
        values["traits"] = Traits(**record.get("traits", {}))
        return cls(**values)


@dataclass(frozen=True, kw_only=True)
class LayerSummary:
    """One layer of a model. The figures are for one sample's forward pass."""

    layer: int
    name: str
    #: The classes of the modules in it.
    kind: str
    output_shape: str
    parameters: int
    flops: int
    #: What it keeps for the backward pass.
    activation_bytes: int
    output_bytes: int


def _with_code(record: Mapping[str, Any]) -> dict[str, Any]:
    return {**record, "code": Code(**record["code"]) if record["code"] else None}
