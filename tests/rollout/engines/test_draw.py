import pytest
import torch
from transformers import TopPLogitsWarper

from prefray.rollout.engines.base import Sampling
from prefray.rollout.engines.draw import draw


@pytest.mark.parametrize(("temperature", "top_p"), [(1, 1), (0.5, 1), (2, 0.7)])
def test_evenly_spread_numbers_give_each_token_its_share(temperature, top_p):
    logits = 2 * torch.randn(1, 700, generator=torch.Generator().manual_seed(0))
    count = 20_000
    uniforms = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    tokens, logps = draw(logits.expand(count, -1), uniforms, Sampling((), temperature, top_p))
    expected = TopPLogitsWarper(top_p)(None, logits / temperature).softmax(1)[0]
    assert (tokens.bincount(minlength=700) - count * expected).abs().max() < 1.01
    torch.testing.assert_close(logps, logits.log_softmax(1)[0, tokens])


def test_an_impossible_token_is_never_drawn():
    logits = torch.full((2, 600), -torch.inf)
    logits[:, [300, 310]] = 0
    edges = torch.tensor([0, 1 - 2**-53], dtype=torch.float64)
    assert draw(logits, edges, Sampling(()))[0].tolist() == [300, 310]
