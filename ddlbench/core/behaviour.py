"""What a rehearsal has shown of a model and its loss. Planning finds it out, and jobs rely on it.

The defaults describe a plain classifier, such as a built-in model on a published dataset.
"""

from dataclasses import dataclass, field
from typing import Literal

#: The label that torch's losses ignore by default.
PADDING_LABEL = -100

#: How the losses of the parts of a batch make up the loss of the whole.
#:
#:     samples   it is their mean, with each part counted by its number of samples
#:     torch     the same, counted by what torch's loss divides by: tokens, or class weights
#:     pair      the loss returns a sum and a weight, and both add up
#:     sum       it is their sum
Weighting = Literal["samples", "torch", "pair", "sum"]

#: How a metric is taken over the whole held-out set.
#:
#:     values    it returns a value for each sample or token, or else a sum and a weight
#:     whole     the outputs and the labels are kept, and it is called once
#:     argmax    the same, but it needs only the predicted classes
#:     mean      it is a mean over samples
#:     rms       it is the root of such a mean
#:     loss      there is no metric, and the score is the held-out loss
Pooling = Literal["values", "whole", "argmax", "mean", "rms", "loss"]


@dataclass(frozen=True, kw_only=True)
class Calling:
    """How the model is called. The first two are for a sample that is a dict."""

    #: The name under which the forward method takes the labels, if it takes them.
    labels_as: str | None = None
    #: Whether the only input is passed by position, as the forward method does not know its
    #: name. Several inputs are then passed as one dict.
    by_position: bool = False
    #: A tuple of plain numbers is batched as a vector. This is its length, if the forward method
    #: takes each number as an argument of its own.
    columns: int = 0
    #: Whether its forward pass takes a gradient itself, as a model of forces does. Evaluation
    #: then has to leave gradients on.
    needs_gradients: bool = False
    #: Whether it changes its inputs in place. It is then given copies, because micro-batches are
    #: views of one tensor, and autograd would take a change to one for a change to all.
    changes_inputs: bool = False


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """How the model's output becomes a loss and a score."""

    #: Whether the loss is computed inside the model.
    own_loss: bool = False
    #: Whether a user's function takes only the output's `logits`, and not the whole output.
    loss_takes_logits: bool = False
    metric_takes_logits: bool = False
    #: The axis of the logits that holds the classes.
    class_axis: int = 1
    #: Labels that have this value, or a negative one, are padding.
    padding_label: int = PADDING_LABEL

    weighting: Weighting = "samples"
    #: What one sample usually weighs. It only keeps the gradients at their usual size.
    usual_weight: float = 1.0
    #: Whether no weighting of the parts of a batch gives the loss of the whole.
    depends_on_split: bool = False

    pooling: Pooling = "values"
    #: Whether the loss also takes what the model returns in evaluation mode.
    has_eval_loss: bool = True
    #: Whether the held-out outputs are kept for a loss that depends on the split, so that it can be
    #: called once on them all.
    loss_of_whole: bool = False
    #: Why the held-out set cannot be scored, if it cannot. Inference then runs without a score.
    refusal: str | None = None

    @property
    def is_weighted(self) -> bool:
        """Whether the weight of a batch is known only once its loss has been computed."""
        return self.weighting in ("torch", "pair")


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What some implementations cannot do, or have to allow for. Lists hold names."""

    #: Whether the data or chance decides which layers are called.
    branches: bool = False
    #: Whether its backward pass runs a re-entrant checkpoint.
    is_reentrant: bool = False
    #: Weights whose gradient is added to more than once in one backward pass.
    accumulated_twice: list[str] = field(default_factory=list)
    sparse_gradients: list[str] = field(default_factory=list)
    #: Weights that have no axes.
    scalars: list[str] = field(default_factory=list)
    #: Weights with a hook on their gradient, before it is accumulated and after.
    gradient_hooks: list[str] = field(default_factory=list)
    accumulation_hooks: list[str] = field(default_factory=list)
    #: Weights that are complex, or have another type than fp32.
    unusual_types: list[str] = field(default_factory=list)
    #: Blocks whose weights are also used while the block is not being called, or get a gradient
    #: that does not come through the block's output.
    open_blocks: list[str] = field(default_factory=list)
    #: Whether it returns an object in which the frameworks would not find the tensors.
    hides_outputs: bool = False
    #: Whether any module has a hook, or a `train` method of its own.
    is_customised: bool = False
