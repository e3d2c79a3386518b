"""Short specs from graphics, statistics, physics, graph learning and language models."""

import math
from typing import Annotated

import numpy as np

import opgen as og
from opgen.specs.norms import rms_norm
from opgen.specs.quantize import quantize_fp8


@og.op(examples=[{"density": "f32[65536, 192]"}])
def render(
    density: Annotated[og.Float, "ray sample"],
    colour: Annotated[og.Float, "ray sample rgb=3"],
    spacing: Annotated[og.Float, "ray sample", og.Frozen],
) -> tuple[Annotated[og.Float, "ray rgb"], Annotated[og.Float, "ray"]]:
    """Volume rendering: each ray's colour and opacity."""
    thickness = og.softplus(density) * spacing
    transmittance = og.exp(thickness - og.cumsum(thickness, "sample"))
    weight = transmittance * -og.expm1(-thickness)
    return og.sum(weight * colour, "sample"), og.sum(weight, "sample")


@og.op(examples=[{"direction": "f32[1000000, 3]"}])
def harmonic_colour(
    direction: Annotated[og.Float, "... xyz=3"], coefficients: Annotated[og.Float, "... basis=9 rgb=3"]
) -> Annotated[og.Float, "... rgb"]:
    """The colour seen from a direction, from real spherical harmonics up to degree 2."""
    x, y, z = og.unstack(direction / og.norm(direction, "xyz"), "xyz")
    c0, c1, c2 = (math.sqrt(n / (4 * math.pi)) for n in (1, 3, 15))
    second = [c2 * x * y, -c2 * y * z, c2 / math.sqrt(12) * (3 * z * z - 1), -c2 * x * z, c2 / 2 * (x * x - y * y)]
    harmonics = og.stack([c0, -c1 * y, c1 * z, -c1 * x, *second], "basis")
    return og.relu(og.sum(harmonics * coefficients, "basis") + 0.5)


@og.op(examples=[{"counts": "i32[4096, 20000]"}])
def negative_binomial_nll(
    counts: Annotated[og.Int, "... gene"],
    log_mean: Annotated[og.Float, "... gene"],
    log_dispersion: Annotated[og.Float, "gene"],
) -> Annotated[og.WideFloat, "..."]:
    """The negative log-likelihood of each row of counts, whose variance is mean + mean**2 / dispersion."""
    dispersion, odds = og.exp(log_dispersion), log_mean - log_dispersion
    ways = og.lgamma(counts + dispersion) - og.lgamma(dispersion) - og.lgamma(counts + 1)
    return -og.sum(ways + counts * og.log_sigmoid(odds) + dispersion * og.log_sigmoid(-odds), "gene")


@og.op(examples=[{"positions": "f32[100000, 3]", "slot": 64}], dynamic=["atom"])
def forces(
    positions: Annotated[og.Float, "atom xyz=3"],
    neighbours: Annotated[og.Int, "atom slot"],
    depth: Annotated[og.Float, ""],
    width: Annotated[og.Float, ""],
) -> Annotated[og.Float, "atom xyz"]:
    """The forces of a Lennard-Jones potential. Each pair is listed at both its atoms, and -1 fills a spare slot."""
    others = og.gather(positions, "atom", neighbours, fill=0.0)
    paired = (neighbours >= 0) & (neighbours != og.arange("atom"))

    def energy(own):
        attraction = (width * width / og.sum((own - others) ** 2, "xyz")) ** 3
        return og.where(paired, 4 * depth * attraction * (attraction - 1), 0)

    return -og.grad(energy)(positions)


@og.op(examples=[{"scores": "f32[2000000, 8]", "values": "f32[100000, 8, 32]"}], dynamic=["edge", "node"])
def edge_attention(
    scores: Annotated[og.Float, "edge head"],
    values: Annotated[og.Float, "node head dim"],
    sources: Annotated[og.Int, "edge"],
    targets: Annotated[og.Int, "edge"],
) -> Annotated[og.Float, "node head dim"]:
    """Each node's mean of its neighbours' values, weighted by a softmax over the edges that arrive there."""
    peak = og.scatter_max(og.stop_gradient(scores), targets, "edge", "node")
    e = og.exp(scores - og.gather(peak, "node", targets))
    share = e / og.gather(og.scatter_add(e, targets, "edge", "node"), "node", targets)
    return og.scatter_add(share * og.gather(values, "node", sources), targets, "edge", "node")


@og.op(examples=[{"logits": "bf16[64, 128256]"}])
def sample_top_p(
    logits: Annotated[og.Float, "... vocab"], p: float = 0.9, key: og.Key | None = None
) -> Annotated[og.Int, "..."]:
    """Draws from the fewest likeliest tokens whose probabilities add up to `p`."""
    ranked, tokens = og.sort(logits, "vocab", descending=True)
    reached = og.cumsum(og.softmax(ranked, "vocab"), "vocab")
    kept = og.minimum(og.min(og.where(reached >= p, reached, math.inf), "vocab"), og.max(reached, "vocab"))
    return og.gather(tokens, "vocab", og.sum(reached <= kept * og.uniform(key, ...), "vocab"))


@og.op(examples=[{"x": "bf16[16384, 7168]", "weight": "bf16"}])
def normalize_and_quantize(
    x: Annotated[og.Float, "... feature"], weight: Annotated[og.Float, "feature"]
) -> tuple[Annotated[og.Float8E4M3, "... feature"], Annotated[og.Float32, "... block"]]:
    """An RMS norm whose result is only ever stored as float8."""
    return quantize_fp8(rms_norm(x, weight))


def main():
    rng = np.random.default_rng(0)

    def normal(*shape):
        return rng.standard_normal(shape, np.float32)

    print("opacity:", render(normal(2, 16), normal(2, 16, 3), np.full((2, 16), 0.1, np.float32))[1])
    print("colour:", harmonic_colour(normal(3), normal(9, 3)))
    print("likelihood:", negative_binomial_nll(rng.poisson(3, (2, 40)), normal(2, 40), normal(40)))
    pair, one = np.float32([[0, 0, 0], [1.5, 0, 0]]), np.float32(1)
    print("forces:", forces(pair, np.array([[1], [0]]), one, one)[:, 0])
    print("attention:", edge_attention(normal(3, 1), normal(2, 1, 2), np.array([0, 1, 1]), np.array([0, 0, 1])).ravel())
    print("tokens:", sample_top_p(np.tile(normal(50), (8, 1)), key=og.key(0)))
    print("scales:", normalize_and_quantize(normal(256), normal(256))[1])


if __name__ == "__main__":
    main()
