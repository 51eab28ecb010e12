"""What a model does in its two passes that some implementations cannot follow."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.overrides import TorchFunctionMode

from ddlbench.core.behaviour import Traits
from ddlbench.core.errors import Unsupported
from ddlbench.workloads import blocks, flops, nested, outputs
from ddlbench.workloads.faults import Fault
from ddlbench.workloads.outputs import Watched
from ddlbench.workloads.rehearsal.trial import Trial, Unknowable
from ddlbench.workloads.skeletons import is_asked_by_assertion
from ddlbench.workloads.stage import overrides_train
from ddlbench.workloads.workload import Workload

#: At most this many of a forward pass's conditions are tried the other way round.
_MOST_CONDITIONS = 8
#: A model that stops at one of these on meta tensors is choosing samples, as a router does.
_ROUTING = ("tolist", "nonzero", "unique", "where", "bincount", "__getitem__")


def as_built(module: nn.Module) -> Traits:
    """What can be seen without running it."""
    trained = {name: it for name, it in module.named_parameters() if it.requires_grad}
    gradient_hooks = [name for name, weight in trained.items() if weight._backward_hooks]
    accumulation_hooks = [name for name, it in trained.items() if it._post_accumulate_grad_hooks]
    has_module_hooks = any(
        part._forward_hooks or part._forward_pre_hooks or part._backward_hooks
        for part in module.modules()
    )
    has_hooks = bool(has_module_hooks or gradient_hooks or accumulation_hooks)
    return Traits(
        scalars=[name for name, weight in module.named_parameters() if weight.dim() == 0],
        unusual_types=[name for name, it in trained.items() if it.dtype != torch.float32],
        sparse_gradients=[
            f"{name}.weight".lstrip(".")
            for name, part in module.named_modules()
            if getattr(part, "sparse", False) is True and f"{name}.weight".lstrip(".") in trained
        ],
        gradient_hooks=gradient_hooks,
        accumulation_hooks=accumulation_hooks,
        is_customised=has_hooks or overrides_train(module),
    )


def with_forward_traits(trial: Trial) -> Workload:
    """Run each sample by itself, and each condition both ways, and see which weights are used."""
    orders = []
    open_blocks: set[str] = set()
    branches = False
    attempts: list[tuple[int, int | None]] = [(place, None) for place in range(trial.size)]
    if not trial.is_real:
        attempts = attempts[:1]
    for place, reversed_condition in attempts:
        inputs, _ = trial.batch([place, place])  # BatchNorm cannot train on a single sample.
        uses = _WeightUses(trial.module, reversed_condition)
        try:
            uses.follow(lambda inputs=inputs: trial.forward(inputs))  # type: ignore[misc]
        except Unknowable:
            branches = branches or uses.last_function in _ROUTING
            continue
        except Fault:
            continue  # The other way of a condition is often just an error.
        orders.append(uses.weights)
        open_blocks |= uses.open_blocks
        if len(orders) == 1 and _may_branch(trial):
            attempts += [(place, it) for it in range(min(uses.conditions, _MOST_CONDITIONS))]
    branches = branches or any(order != orders[0] for order in orders)
    workload = trial.workload.with_traits(branches=branches, open_blocks=sorted(open_blocks))
    # The FLOPs were counted along only one of the ways.
    return workload.with_model(flops=None) if branches else workload


def _may_branch(trial: Trial) -> bool:
    """Many of transformers' models draw a number for each layer, although they never drop any."""
    library = trial.workload.model.library
    if library is None or library.library != "transformers" or library.runs_own_code:
        return True
    config: Any = trial.module.config
    return any(rate for name, rate in config.to_dict().items() if name.endswith("layerdrop"))


class _WeightUses(TorchFunctionMode):
    """Which weights one forward pass uses, in their order, and from where."""

    def __init__(self, module: nn.Module, reversed_condition: int | None) -> None:
        super().__init__()
        self.weights: list[str] = []
        self.open_blocks: set[str] = set()
        #: How often a tensor has been asked whether it is true.
        self.conditions = 0
        self.last_function = ""
        self._reversed_condition = reversed_condition
        self._names = {id(weight): name for name, weight in module.named_parameters()}
        self._unit_names = {part: name for name, part in module.named_modules()}
        self._units = {id(it): unit for unit in blocks.shards(module) for it in unit.parameters()}
        self._being_called: list[nn.Module] = []
        self._module = module

    def follow(self, forward: Callable[[], Any]) -> None:
        def leave(part: nn.Module, *_: Any) -> None:
            self._being_called.pop()
            if part is self._module and not self._being_called:
                stack.close()

        def enter(part: nn.Module, _: Any) -> None:
            # The mode is entered here, so that it is the first to see each function.
            if part is self._module and not self._being_called:
                stack.enter_context(self)
            self._being_called.append(part)

        with (
            ExitStack() as stack,
            modules.register_module_forward_pre_hook(enter),
            modules.register_module_forward_hook(leave, always_call=True),
        ):
            forward()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        self.last_function = getattr(func, "__name__", "")
        if func is Tensor.__bool__:
            is_true = is_asked_by_assertion() if args[0].is_meta else func(*args)
            self.conditions += 1
            return is_true != (self.conditions - 1 == self._reversed_condition)
        result = func(*args, **(kwargs or {}))
        if nested.tensors(result):  # To ask for a weight's shape or type is not to use it.
            for tensor in nested.tensors((args, kwargs or {})):
                self._note(tensor)
        return result

    def _note(self, tensor: Tensor) -> None:
        if id(tensor) not in self._names:
            return
        self.weights.append(self._names[id(tensor)])
        unit = self._units.get(id(tensor))
        if unit is not None and unit not in self._being_called:
            self.open_blocks.add(self._unit_names[unit])


class Backward:
    """One backward pass from the loss."""

    def __init__(self, trial: Trial) -> None:
        module, workload = trial.module, trial.workload
        inputs, labels = trial.batch(range(trial.size))
        with _noting_exits(module) as exits:
            output = trial.forward(inputs)
        with trial.reporting("the loss"):
            loss = workload.objective.loss(output, labels, trial.size).mean
        if not loss.requires_grad:
            raise Fault(f"the loss does not depend on any weight of {workload.model.name}")

        self.is_reentrant = any("CheckpointFunction" in it.name() for it in _graph([loss]))
        results = outputs.tensors_of(output)
        visible = outputs.visible_tensors(output.output if isinstance(output, Watched) else output)
        self.hides_outputs = len(visible) < len(results)
        #: The blocks whose weights the loss also reaches by another way than their output.
        self.bypassed_blocks = [
            name
            for name, block in module.named_modules()
            if block in exits
            and _weights_behind([loss], exits[block]) & {id(it) for it in block.parameters()}
        ]
        behind_output = _weights_behind(results)
        trained = {name: it for name, it in module.named_parameters() if it.requires_grad}
        accumulations: Counter[str] = Counter()
        sparse = []

        def note(name: str, weight: Tensor) -> None:
            if weight.grad is not None:
                accumulations[name] += 1
                if weight.grad.is_sparse:
                    sparse.append(name)

        with ExitStack() as hooks, trial.reporting("the backward pass"):
            for name, weight in trained.items():
                hook = weight.register_post_accumulate_grad_hook(lambda it, n=name: note(n, it))
                hooks.enter_context(hook)
            loss.backward()
        module.zero_grad()

        self.sparse = sparse
        self.accumulated_twice = [name for name, count in accumulations.items() if count > 1]
        #: The weights that got no gradient, and whether the output reaches any of those.
        self.missed = [name for name in trained if name not in accumulations]
        self.ignores_an_output = any(id(trained[name]) in behind_output for name in self.missed)


def backward_flops(trial: Trial) -> int | None:
    """For one sample, or None if they cannot be counted."""
    inputs, _ = trial.batch(range(2))
    with suppress(Unsupported):
        results = [it for it in outputs.tensors_of(trial.forward(inputs)) if it.requires_grad]
        gradients = [torch.ones_like(result) for result in results]
        with trial.reporting("the backward pass"):
            _, count = flops.count(lambda: torch.autograd.backward(results, gradients))
        trial.module.zero_grad()
        return count // 2
    return None


@contextmanager
def _noting_exits(module: nn.Module) -> Iterator[dict[nn.Module, list[Any]]]:
    """For each block that is called, the nodes of its outputs in the autograd graph."""
    exits: dict[nn.Module, list[Any]] = defaultdict(list)

    def note(block: nn.Module, inputs: Any, output: Any) -> None:
        exits[block] += [tensor.grad_fn for tensor in outputs.visible_tensors(output)]

    with ExitStack() as hooks:
        for block in blocks.shards(module):
            hooks.enter_context(block.register_forward_hook(note))
        yield exits


def _weights_behind(results: list[Tensor], barriers: Iterable[Any] = ()) -> set[int]:
    """The ids of the weights that a backward pass reaches without passing the barriers."""
    return {id(node.variable) for node in _graph(results, barriers) if hasattr(node, "variable")}


def _graph(results: list[Tensor], barriers: Iterable[Any] = ()) -> Iterator[Any]:
    """The nodes that a backward pass from these reaches."""
    visited = set(barriers)
    waiting = [result.grad_fn for result in results]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in visited:
            visited.add(node)
            waiting.extend(earlier for earlier, _ in node.next_functions)
            yield node
