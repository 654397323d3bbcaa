import pytest
import torch

from prefray.rollout.engines.rounding import dithered


def test_a_change_far_below_the_precision_survives_on_average():
    torch.manual_seed(0)
    base = torch.randn(512, 512).bfloat16().float()
    change = 1e-4 * torch.randn(512, 1) * torch.randn(1, 512)

    def kept(rounded):
        return (((rounded - base) * change).sum() / change.square().sum()).item()

    weights = {"base": base, "merged": base + change}
    once, again = (dithered(weights, torch.bfloat16) for _ in range(2))
    assert kept(weights["merged"].bfloat16()) < 0.5
    assert kept(once["merged"]) == pytest.approx(1, abs=0.05)
    assert torch.equal(once["base"].float(), base) and torch.equal(once["merged"], again["merged"])
