"""The networks of `keras.applications`, frozen under a new head, with weights that keep a signal alive."""

from functools import partial

import numpy as np

from tests.models.keras_.architectures import L, keras, randomised


def application(name, side, package=None):
    preprocess = getattr(keras.applications, package).preprocess_input if package else lambda x: x
    base = getattr(keras.applications, name)(weights=None, include_top=False, input_shape=(side, side, 3))
    x = L.Input((side, side, 3))
    y = L.GlobalAveragePooling2D()(base(preprocess(x), training=False))
    model = randomised(keras.Model(x, L.Dense(3)(y)))
    for layer in base.layers:
        if isinstance(layer, L.BatchNormalization):
            layer.momentum = 0.0
            layer.beta.assign(layer.beta + 1)  # or else the network is chaotic, and amplifies rounding
    base(preprocess(np.float32(np.random.default_rng(0).normal(size=(32, side, side, 3)) * 2)), training=True)
    base.trainable = False
    return model


APPLICATIONS = {
    name: partial(application, name, *rest)
    for name, *rest in [
        ("MobileNet", 32),
        ("MobileNetV2", 32, "mobilenet_v2"),
        ("MobileNetV3Small", 32),
        ("EfficientNetB0", 32),
        ("EfficientNetV2B0", 32),
        ("Xception", 71),
        ("DenseNet121", 32, "densenet"),
        ("InceptionV3", 75),
        ("InceptionResNetV2", 75),
        ("NASNetMobile", 32),
        ("ResNet50", 32, "resnet"),
        ("ResNet50V2", 32),
        ("VGG16", 32, "vgg16"),
    ]
}
