"""The cases of test_tensorflow.py. ranks.py runs them, so pytest never imports TensorFlow."""

import math
import sys
from contextlib import nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import ranks
import tensorflow_models
import torch
import torchvision
from torch import nn
from torch.nn import functional

from ddlbench.core.data import Data, Model
from ddlbench.implementations.base import trainer_class
from ddlbench.worker import exactness, verification
from ddlbench.workloads import vision
from ddlbench.workloads.batches import Batch
from ddlbench.workloads.workload import Workload

CLASSES = 5


def narrow_vgg(shape, classes):
    """torchvision's VGG for ImageNet, but with few weights."""
    with torch.device("meta"):
        model = torchvision.models.vgg11()
    model.features = torchvision.models.vgg.make_layers([4, "M", 4, "M"])
    for index, sizes in {0: (4 * 7 * 7, 8), 3: (8, 8), 6: (8, classes)}.items():
        model.classifier[index] = nn.Linear(*sizes)
    return model


@dataclass(frozen=True)
class Named(Workload):
    """A name that ends in @224 is the form for ImageNet, which also takes smaller images."""

    def build(self, seed):
        torch.manual_seed(seed)
        name, _, side = self.model.name.partition("@")
        shape = (3, int(side), int(side)) if side else tuple(self.data.shape)
        factory = narrow_vgg if name == "narrow_vgg" else getattr(tensorflow_models, name, None)
        return factory(shape, CLASSES) if factory else vision.build(name, shape, CLASSES)


def setup_of(world, model, shape, **settings):
    setup = ranks.setup_of(world, "tensorflow", str(world.size), **settings)
    data = Data("noise", shape, CLASSES, train=53, held_out=37, fingerprint="", recipe="plain")
    workload = Named(Model(model), data)
    return replace(setup, workload=workload, model=workload.build(0), channels_last=False)


def _relative(actual, expected):
    """The largest error of any tensor, as a share of the norm of them all."""
    whole = math.hypot(*(float(it.norm()) for it in expected.values()))
    return max(float((actual[name] - it).norm()) for name, it in expected.items()) / whole


def gradient_error(world, implementation, model, shape):
    """How far the gradients, the statistics and the held-out output are from torch's, in fp64."""
    from ddlbench.implementations.tensorflow import cluster
    from ddlbench.implementations.tensorflow.library import tf
    from ddlbench.implementations.tensorflow.network import Network
    from ddlbench.implementations.tensorflow.translation import translate
    from ddlbench.implementations.tensorflow.variables import Variables

    setup = setup_of(world, model, shape)
    module = setup.model.double()
    translation = translate(module, setup.workload)
    variables = Variables(cluster.strategy_for(setup.config, world), module, translation)
    network = Network(variables.by_name, tf.float64, is_on_gpu=False)
    x, factors = torch.randn(3, *shape).double(), torch.randn(3, CLASSES).double()
    given = tf.constant((x.permute(0, 2, 3, 1) if translation.takes_nhwc else x).numpy())
    weights = {name: variables.by_name[name] for name in variables.trained}
    with tf.GradientTape() as tape:
        tape.watch(weights)
        total = tf.reduce_sum(network.run(translation.training, given, None) * factors.numpy())
    values = variables.by_name | tape.gradient(total, weights)
    actual = {name: variables.in_torch_layout(name, it) for name, it in values.items()}
    output = torch.from_numpy(network.run(translation.evaluation, given, None).numpy())

    with exactness.without_dropout():
        (module(x) * factors).sum().backward()
    gradients = {name: it.grad for name, it in module.named_parameters() if it.grad is not None}
    errors = [_relative(actual, gradients), _relative({0: output}, {0: module.eval()(x).detach()})]
    if statistics := {name: it for name, it in module.named_buffers() if it.is_floating_point()}:
        errors.append(_relative(actual, statistics))
    return max(errors)


def averaged():
    """The replicas' gradients are averaged, although each is already a part of the mean."""
    trainer = trainer_class("tensorflow")
    add = trainer._sum_over_replicas
    return mock.patch.object(
        trainer, "_sum_over_replicas", lambda self, tensors: [it / 2 for it in add(self, tensors)]
    )


def keras_momentum():
    """The learning rate goes into the momentum, as in Keras's SGD."""
    from ddlbench.implementations.tensorflow.library import tf

    rule = tf.raw_ops.ResourceApplyKerasMomentum
    return mock.patch.object(tf.raw_ops, "ResourceApplyMomentum", rule)


def verify_model(world, implementation, model, patch=None, **settings):
    setup = setup_of(world, model, [3, 10, 14], batch_size=13, **settings)
    with globals()[patch]() if patch else nullcontext():
        return verification.verify(setup, Path(), weight_bytes=0)


def error_in_its_precision(world, implementation, model="everything", **settings):
    """Verification runs in fp64, which has other kernels. This compares a step with torch's."""
    setup = setup_of(world, model, [3, 10, 14], batch_size=16, weight_decay=0, **settings)
    trainer = trainer_class("tensorflow")(replace(setup, has_dropout=False))
    x, labels = torch.randn(16, 3, 10, 14), torch.arange(16) % CLASSES
    trainer.train(iter([Batch(x, labels, 16, lr=0.1)]), lambda loss: True)

    module = setup.workload.build(0).train()
    before = {name: it.clone() for name, it in module.state_dict().items()}
    with exactness.without_dropout():
        functional.cross_entropy(module(x), labels).backward()
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    actual = {name: it - before[name] for name, it in trainer.states()[0].items()}
    statistics = [(name, it) for name, it in module.named_buffers() if it.is_floating_point()]
    return max(
        _relative(actual, {name: it.detach() - before[name] for name, it in tensors})
        for tensors in (module.named_parameters(), statistics)
        if tensors
    )


class Dropping(Workload):
    """Its dropout stays on in evaluation, where its masks can be seen."""

    def build(self, seed):
        linear = nn.Linear(1, 100_000)
        nn.init.ones_(linear.bias)
        dropout = tensorflow_models._Calls(lambda x: functional.dropout(x, 0.25))
        return nn.Sequential(linear, dropout)


def dropout_masks(world, implementation):
    setup = setup_of(world, "perceptron", [1])
    workload = Dropping(setup.workload.model, setup.data)
    setup = replace(setup, workload=workload, model=workload.build(0))
    trainer = trainer_class("tensorflow")(setup)
    first, second = (trainer.predict(Batch(torch.zeros(2, 1), None, 2)) for _ in range(2))
    return {
        "values": first.unique().tolist(),
        "dropped": float((first == 0).float().mean()),
        "dropped_twice": float(((first == 0) & (second == 0)).float().mean()),
    }


if __name__ == "__main__":
    for function in (gradient_error, verify_model, error_in_its_precision, dropout_masks):
        setattr(ranks, function.__name__, function)
    ranks.main(sys.argv[1])
