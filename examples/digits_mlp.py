"""Trains an MLP on scikit-learn's handwritten digits. Its three weights are of three types, and Adam trains them all.

python examples/digits_mlp.py [--cupy] [--epochs N]
"""

import argparse
import importlib
from typing import Annotated, NamedTuple

import numpy as np
from rich.progress import Progress
from sklearn.datasets import load_digits

import opgen as og
from opgen.specs.dense import LinearMap, LowRank, Matrix, SumMatrix, dense
from opgen.specs.losses import cross_entropy

Images = Annotated[og.Float, "... fan_in"]
Labels = Annotated[og.Int, "..."]
Number = Annotated[og.Float, ""]

BATCH, HELD_OUT = 100, 397  # of 1,797 images


class Layer(NamedTuple):
    weight: Matrix | LinearMap
    bias: Annotated[og.Float, "fan_out"]


def logits(model, images):
    *hidden, last = model
    x = images / 16  # pixels run from 0 to 16
    for layer in hidden:
        x = og.rename(dense(x, layer.weight, layer.bias, activation="relu"), fan_out="fan_in")
    return og.rename(dense(x, last.weight, last.bias), fan_out="vocab")


@og.op
def loss(model: list[Layer], images: Images, labels: Labels) -> Number:
    return cross_entropy(logits(model, images), labels)


@og.op
def accuracy(model: list[Layer], images: Images, labels: Labels) -> Number:
    return og.mean(og.argmax(logits(model, images), "vocab") == labels, ...)


@og.op
def random_like(matrix: Matrix, key: og.Key | None = None) -> Matrix:
    return og.normal(key, ("fan_out", "fan_in")) * og.rsqrt(og.size("fan_in"))


def new_model(xp):
    """Widths 64, 96, 48 and 10, in arrays of the library `xp`."""
    keys = og.Generator(0)

    def zeros(*shape):
        return xp.zeros(shape, "float32")

    def drawn(*shape):
        return random_like(zeros(*shape), keys)

    return [
        Layer(drawn(96, 64), zeros(96)),
        Layer(LowRank(base=drawn(48, 96), down=drawn(8, 96), up=zeros(48, 8)), zeros(48)),
        Layer(SumMatrix(drawn(10, 48), zeros(10, 48)), zeros(10)),
    ]


def train(model, images, labels, epochs):
    optimizer = og.optim.Adam(model)
    loss_and_gradients = og.value_and_grad(loss, wrt=["model"])
    batches = epochs * [slice(start, start + BATCH) for start in range(0, len(images), BATCH)]
    with Progress() as progress:
        bar = progress.add_task("training", total=len(batches))
        for step, batch in enumerate(batches):
            optimizer.lr = 0.02 * (1 - step / len(batches))
            value, gradients = loss_and_gradients(model, images[batch], labels[batch])
            model = optimizer.step(model, gradients["model"])
            progress.update(bar, advance=1, description=f"loss {float(value):.3f}")
    return model


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cupy", action="store_true", help="train on the GPU, with CuPy arrays")
    parser.add_argument("--epochs", type=int, default=15)
    options = parser.parse_args(arguments)
    xp = importlib.import_module("cupy" if options.cupy else "numpy")

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = xp.asarray(digits.data[order].astype("float32")), xp.asarray(digits.target[order])
    model = train(new_model(xp), images[HELD_OUT:], labels[HELD_OUT:], options.epochs)
    correct = float(accuracy(model, images[:HELD_OUT], labels[:HELD_OUT]))
    print(f"held-out accuracy {correct:.1%}")
    return model, correct


if __name__ == "__main__":
    main()
