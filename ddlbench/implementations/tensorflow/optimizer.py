"""torch's SGD, AdamW and clipping, on TensorFlow's fused update kernels.

Keras's optimisers have other rules. Its SGD, for one, keeps the learning rate in the momentum.
"""

from typing import Any

import numpy as np

from ddlbench.core.config import Config
from ddlbench.implementations.tensorflow.library import tf
from ddlbench.implementations.tensorflow.network import Tensor
from ddlbench.implementations.tensorflow.variables import local_variable

_SECOND_BETA = 0.999
#: torch adds this to the norm by which it divides.
_CLIP_EPSILON = 1e-6


class Optimizer:
    def __init__(self, strategy: Any, weights: list[Any], config: Config, epsilon: float) -> None:
        self.weights = weights
        self.config = config
        self.epsilon = epsilon

        def zeros(shape: Any, dtype: Any) -> Any:
            # Every rank starts from zeros, so nothing has to be sent.
            return local_variable(strategy, np.zeros(shape, dtype.name), is_mirrored=False)

        #: For each weight, its momentum, or AdamW's two moments.
        self._moments = [
            [zeros(weight.shape, weight.dtype) for _ in range(config.optimiser_copies)]
            for weight in weights
        ]
        self._updates = zeros((), tf.float64)

    @property
    def state(self) -> list[Any]:
        """All of its variables. Each starts as zeros."""
        return [self._updates, *(moment for moments in self._moments for moment in moments)]

    def apply(self, gradients: list[Tensor], lr: Tensor) -> None:
        if max_norm := self.config.clip:
            factor = tf.minimum(max_norm / (tf.linalg.global_norm(gradients) + _CLIP_EPSILON), 1)
            gradients = [gradient * factor for gradient in gradients]
        rules = {"sgd": self._sgd, "adamw": self._adamw}
        rules[self.config.optimizer](gradients, lr)

    def _sgd(self, gradients: list[Tensor], lr: Tensor) -> None:
        momentum = tf.constant(self.config.momentum, lr.dtype)
        for weight, gradient, moments in zip(self.weights, gradients, self._moments, strict=True):
            if self.config.weight_decay:
                gradient += self.config.weight_decay * weight
            if moments:
                tf.raw_ops.ResourceApplyMomentum(
                    var=weight.handle,
                    accum=moments[0].handle,
                    lr=lr,
                    grad=gradient,
                    momentum=momentum,
                )
            else:
                tf.raw_ops.ResourceApplyGradientDescent(var=weight.handle, alpha=lr, delta=gradient)

    def _adamw(self, gradients: list[Tensor], lr: Tensor) -> None:
        updates = self._updates.assign_add(1)
        betas = tf.constant([self.config.momentum, _SECOND_BETA], tf.float64)
        powers = betas**updates
        # The kernel adds its epsilon before it corrects the second moment's bias, and torch after.
        epsilon = tf.cast(self.epsilon * tf.sqrt(1 - powers[1]), lr.dtype)
        beta1, beta2 = tf.unstack(tf.cast(betas, lr.dtype))
        beta1_power, beta2_power = tf.unstack(tf.cast(powers, lr.dtype))
        for weight, gradient, moments in zip(self.weights, gradients, self._moments, strict=True):
            if self.config.weight_decay:
                weight.assign(weight * (1 - lr * self.config.weight_decay), read_value=False)
            tf.raw_ops.ResourceApplyAdam(
                var=weight.handle,
                m=moments[0].handle,
                v=moments[1].handle,
                beta1_power=beta1_power,
                beta2_power=beta2_power,
                lr=lr,
                beta1=beta1,
                beta2=beta2,
                epsilon=epsilon,
                grad=gradient,
            )
