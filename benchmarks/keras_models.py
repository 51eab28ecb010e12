"""Two built-in models, written directly in Keras layers. tensorflow_rate.py is measured by them."""

from typing import Any

import keras
from keras import layers


def lenet(shape: list[int], classes: int) -> Any:
    return keras.Sequential(
        [
            keras.Input(shape),
            layers.Conv2D(16, 5),
            layers.MaxPooling2D(2),
            layers.ReLU(),
            layers.Conv2D(32, 5),
            layers.MaxPooling2D(2),
            layers.ReLU(),
            layers.Flatten(),
            layers.Dense(128, activation="relu"),
            layers.Dense(classes),
        ]
    )


def resnet20(shape: list[int], classes: int) -> Any:
    """Its strided convolutions have Keras's own padding, which is the fastest."""

    def conv_norm(x: Any, width: int, kernel: int, stride: int = 1) -> Any:
        x = layers.Conv2D(width, kernel, stride, padding="same", use_bias=False)(x)
        return layers.BatchNormalization(momentum=0.9, epsilon=1e-5)(x)

    images = keras.Input(shape)
    x = layers.ReLU()(conv_norm(images, 16, 3))
    for width in (16, 16, 16, 32, 32, 32, 64, 64, 64):
        stride = width // x.shape[-1]
        shortcut = conv_norm(x, width, 1, stride) if stride > 1 else x
        x = conv_norm(layers.ReLU()(conv_norm(x, width, 3, stride)), width, 3)
        x = layers.ReLU()(layers.Add()([x, shortcut]))
    return keras.Model(images, layers.Dense(classes)(layers.GlobalAveragePooling2D()(x)))
