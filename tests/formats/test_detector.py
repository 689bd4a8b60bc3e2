"""The stored detector. Never rewrite the sample."""

import json
from pathlib import Path

import torch

import hyperprune

SAMPLE = Path(__file__).with_name("version5") / "detector"


def test_a_pruned_fcos_with_a_lower_resolution_finds_the_same_boxes():
    pictures = torch.linspace(0, 1, 2 * 3 * 48 * 64).view(2, 3, 48, 64).mul(9).sin().abs()
    best = json.loads((SAMPLE / "expected.json").read_text())
    for found, expected in zip(hyperprune.load(SAMPLE)(pictures), best, strict=True):
        for name, values in expected.items():
            torch.testing.assert_close(found[name][:5], torch.tensor(values), atol=1e-3, rtol=1e-3)


def test_a_list_of_pictures_gets_boxes_in_each_ones_own_pixels():
    detector, shades = hyperprune.load(SAMPLE), torch.tensor([0.9, 0.2, 0.4]).view(3, 1, 1)
    own, other = detector([shades.expand(3, 48, 64), shades.expand(3, 96, 32)])
    torch.testing.assert_close(own, detector(shades.expand(1, 3, 48, 64))[0])
    assert len(own["boxes"])
    torch.testing.assert_close(other["boxes"][0], own["boxes"][0] * torch.tensor([0.5, 2, 0.5, 2]))
