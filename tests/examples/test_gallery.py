"""The gallery, against PyTorch in float64; and what each spec costs at a real size."""

import math

import numpy as np
import pytest
import torch
from examples.test_row_examples import example
from torch_twin import assert_matches

import opgen as og

gallery = example("gallery")
RNG = np.random.default_rng(0)
normal = RNG.standard_normal


def test_the_demo_runs(capsys):
    gallery.main()
    printed = capsys.readouterr().out
    assert printed.count(":") == 7 and "nan" not in printed


def test_render():
    def twin(density, colour, spacing):
        alpha = 1 - torch.exp(-torch.nn.functional.softplus(density) * spacing.detach())
        weight = alpha * torch.cat([torch.ones_like(alpha[:, :1]), 1 - alpha[:, :-1]], 1).cumprod(1)
        return (weight[..., None] * colour).sum(1), weight.sum(1)

    assert_matches(gallery.render, twin, normal((5, 70)), normal((5, 70, 3)), RNG.uniform(0, 0.1, (5, 70)))


def test_the_harmonics_are_orthonormal_and_pass_their_check():
    z, weights = np.polynomial.legendre.leggauss(4)
    angle, radius = np.arange(8) * math.pi / 4, np.sqrt(1 - z * z)[:, None]
    directions = np.stack(np.broadcast_arrays(radius * np.cos(angle), radius * np.sin(angle), z[:, None]), -1)
    colour, pullback = gallery.harmonic_colour.vjp(3 * directions, np.zeros((4, 8, 9, 3)))
    harmonics = pullback(np.ones_like(colour))["coefficients"][..., 0]
    gram = np.einsum("z,zai,zaj->ij", weights * math.pi / 4, harmonics, harmonics)
    np.testing.assert_allclose(gram, np.eye(9), atol=1e-13)
    og.check(gallery.harmonic_colour, direction="f64[37, 3]", coefficients="float64")


def test_negative_binomial():
    def twin(counts, log_mean, log_dispersion):
        model = torch.distributions.NegativeBinomial(log_dispersion.exp(), logits=log_mean - log_dispersion)
        return -model.log_prob(counts.double()).sum(-1)

    assert_matches(gallery.negative_binomial_nll, twin, RNG.poisson(3, (6, 40)), normal((6, 40)), normal(40))


def test_forces_are_minus_the_slope_of_the_total_energy():
    def twin(positions, neighbours, depth, width):
        r = (positions[:, None] - positions)[~torch.eye(5, dtype=bool)].norm(dim=-1)
        energy = (2 * depth * ((width / r) ** 12 - (width / r) ** 6)).sum()
        return -torch.autograd.grad(energy, positions, create_graph=True)[0]

    neighbours = np.where(np.eye(5, dtype=bool), -1, np.arange(5))
    assert_matches(gallery.forces, twin, 2 * normal((5, 3)), neighbours, np.array(0.7), np.array(1.1))


def test_edge_attention():
    def twin(scores, values, sources, targets):
        arriving = [targets == node for node in range(len(values))]
        return torch.stack([(scores[e].softmax(0)[..., None] * values[sources[e]]).sum(0) for e in arriving])

    sources, targets = RNG.integers(0, 29, (2, 100))
    assert_matches(gallery.edge_attention, twin, 500 + normal((100, 2)), normal((30, 2, 4)), sources, targets)


def test_top_p_draws_from_the_nucleus_in_proportion():
    probabilities = np.float32([0.05, 0.5, 0.1, 0.3, 0.05])
    logits = np.tile(np.log(probabilities), (4000, 1))
    for p, expected in ((0.85, [0, 5 / 9, 1 / 9, 3 / 9, 0]), (0.0, [0, 1, 0, 0, 0]), (1.0, probabilities)):
        shares = np.bincount(gallery.sample_top_p(logits, p, og.key(0)), minlength=5) / len(logits)
        np.testing.assert_allclose(shares, expected, atol=0.03)
        assert (shares == 0).tolist() == [share == 0 for share in expected]


def test_normalize_and_quantize():
    x, weight = normal((3, 256)).astype(np.float32), normal(256).astype(np.float32)
    q, scales = gallery.normalize_and_quantize(x, weight)
    expected = torch.nn.functional.rms_norm(torch.tensor(x), [256], torch.tensor(weight), 1e-6)
    np.testing.assert_allclose(q.astype(float) * scales.repeat(128, -1), expected, rtol=2**-4, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "forward", "both", "most_bytes"),
    [
        ("render", 1, 2, 65536 * 192 * 4),  # a float for each sample
        ("harmonic_colour", 1, 2, 1_000_000 * 8),  # a length and three signs for each point
        ("negative_binomial_nll", 1, 4, 20_000 * 4),  # nothing for each count
        ("forces", 1, 7, 100_000 * 64 * 32),  # a vector and a sort's key and place for each pair
        ("edge_attention", 11, 26, 2_000_000 * 8 * 20),  # five floats for each score, and no message of 32
        ("sample_top_p", 7, 7, 64 * 128256 * 17),  # a sort's key and place for each logit
        ("normalize_and_quantize", 1, 4, 16384 * 7168 // 8),  # far less than the normalized rows
    ],
)
def test_the_plan_is_sane_at_a_real_size(name, forward, both, most_bytes):
    """A sorted scatter takes a sort and three launches, and a long row's reduction two launches."""
    op = getattr(gallery, name)
    s = op.specialize(**op.examples[0])
    assert s.cost(backward=False).launches <= forward
    assert s.cost().launches <= both and s.cost().peak_bytes <= most_bytes
