"""A two-layer character BiLSTM learns to tell English words from shuffles of their letters.

The words are those of Python's own language reference (`pydoc_data.topics`). Nobody labelled them: by rule, a word is 1
and a shuffle is 0. After training, each held-out word gets the same score alone as in a batch, bit for bit.
"""

import re
from pydoc_data.topics import topics
from typing import Annotated, NamedTuple

import numpy as np
from rich.progress import track

import opgen as og
from opgen.specs.recurrent import Lengths, RNNWeights, lstm

Letters = Annotated[og.Int, "batch time"]
Scores = Annotated[og.Float, "batch"]


class Model(NamedTuple):
    embedding: Annotated[og.Float, "letter feature"]
    layers: list[tuple[RNNWeights, RNNWeights]]
    readout: Annotated[og.Float, "direction hidden"]


@og.op
def score(model: Model, letters: Letters, lengths: Lengths) -> Scores:
    """The log-odds that each sequence is a word."""
    x = og.gather(model.embedding, "letter", letters)  # NaN in the padding, which no layer reads
    for forward, backward in model.layers:
        y, h, _ = lstm(x, forward, backward, lengths=lengths)
        x = og.rename(y, output="feature")
    return og.sum(h * model.readout, ("direction", "hidden"))


@og.op(dynamic=["batch"])
def loss(
    model: Model, letters: Letters, lengths: Lengths, real: Annotated[og.Bool, "batch"]
) -> Annotated[og.Float, ""]:
    odds = score(model, letters, lengths)
    return -og.mean(og.log_sigmoid(og.where(real, odds, -odds)), "batch")


def new_model(rng, feature=16, hidden=16):
    def drawn(*shape):
        return rng.uniform(-(hidden**-0.5), hidden**-0.5, shape).astype(np.float32)

    def direction(width):
        return RNNWeights(drawn(4 * hidden, width), drawn(4 * hidden, hidden), drawn(4 * hidden))

    layers = [(direction(width), direction(width)) for width in (feature, 2 * hidden)]
    return Model(rng.standard_normal((26, feature), np.float32), layers, drawn(2, hidden))


def encode(words):
    """The letters as numbers, padded with -1, and the lengths."""
    lengths = np.array([len(word) for word in words])
    letters = np.full((len(words), lengths.max()), -1)
    for row, word in zip(letters, words):
        row[: len(word)] = [ord(letter) - ord("a") for letter in word]
    return letters, lengths


def with_shuffles(words, rng):
    """The words, then a shuffle of each; and which are real."""
    shuffles = ["".join(rng.permutation(list(word))) for word in words]
    return [*words, *shuffles], np.arange(2 * len(words)) < len(words)


def load_words(rng, held_out=250):
    """Distinct words of 5 to 12 letters: those to train on, and those held out."""
    words = rng.permutation(sorted(set(re.findall(r"\b[a-z]{5,12}\b", " ".join(topics.values())))))
    return words[held_out:], words[:held_out]


def train(model, words, rng, steps=200, batch=16):
    optimizer = og.optim.Adam(model, lr=0.02)
    loss_and_gradients = og.value_and_grad(loss, wrt=["model"])
    for _ in track(range(steps), "training"):
        texts, real = with_shuffles(rng.choice(words, batch), rng)
        _, gradients = loss_and_gradients(model, *encode(texts), real)
        model = optimizer.step(model, gradients["model"])
    return model


def main():
    rng = np.random.default_rng(0)
    training, held_out = load_words(rng)
    model = train(new_model(rng), training, rng)

    texts, real = with_shuffles(held_out, rng)
    with og.config(batch_invariant=True):
        together = score(model, *encode(texts))
        alone = np.concatenate([score(model, *encode([word])) for word in held_out])
    accuracy, same = np.mean((together > 0) == real), np.sum(alone == together[real])
    print(f"held-out accuracy {accuracy:.1%}; {same} of {len(held_out)} words score the same alone as in a batch")
    return accuracy, alone, together[real]


if __name__ == "__main__":
    main()
