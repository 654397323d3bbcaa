"""What saves time or memory must leave scores and gradients as the model's own forward has them."""

import numpy as np
import pytest
import torch

from prefray.data.groups import Group, Reply
from prefray.model import states
from prefray.model.experts import LazyExperts
from prefray.model.load import mapped
from prefray.model.probe import choose_scorer
from prefray.model.score import PlainScorer
from prefray.model.source import locate
from prefray.workers.scoring import ScoringWorker
from tests.helpers import (
    gradient,
    groups_of,
    make_model,
    own_logps,
    random_pairs,
    relative_error,
    save_model,
)

PAIRS = random_pairs([(40, 25, 7), (3, 8, 22), (12, 1, 6)])
FAMILIES = {
    "llama": {},
    "gemma2": {"head_dim": 8, "sliding_window": 16, "final_logit_softcapping": 2.0},
    "mistral": {"sliding_window": 16},
    "gpt_oss": {"head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
}


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("frozen_head", [False, True])
def test_chunks_and_a_frozen_head_give_the_same_gradient(family, frozen_head):
    own, packed = (make_model(family, **FAMILIES[family]) for _ in range(2))
    for model in (own, packed):
        model.lm_head.requires_grad_(not frozen_head)
    scorer, why_plain = choose_scorer(packed, 100)
    scorer.offload_activations()
    scorer.chunk, weights = 16, torch.linspace(-1, 2, 6)
    (scorer(groups_of(PAIRS)) @ weights).backward()
    (own_logps(own, PAIRS).flatten() @ weights).backward()
    assert why_plain is None and relative_error(gradient(packed), gradient(own)) < 1e-4


def test_the_last_layers_feed_forward_takes_only_tokens_that_predict_a_scored_one():
    model, taken = make_model(), []
    scorer = choose_scorer(model, 100)[0]
    for layer in model.model.layers:
        layer.mlp.up_proj.register_forward_pre_hook(lambda _, x: taken.append(x[0].shape[1]))
    scorer(groups_of(PAIRS[:1]))
    assert taken == [80, 25 + 7 - 1]


@pytest.mark.parametrize("path", ["fast", "plain"])
@pytest.mark.parametrize("most", [32, 12], ids=["whole", "folded"])
def test_a_replys_state_is_the_mean_of_the_middle_layers(path, most, monkeypatch):
    monkeypatch.setattr(states, "MOST_FEATURES", most)
    model, expected = make_model(num_hidden_layers=4), []
    for pair in PAIRS:
        for reply in pair.replies:
            ids = torch.tensor([[*pair.prompt, *reply.ids[:-1]]])
            hidden = model(ids, output_hidden_states=True).hidden_states[2][
                0, len(pair.prompt) - 1 :
            ]
            mean = (hidden / hidden.square().mean(1, keepdim=True).sqrt()).mean(0).detach().numpy()
            expected.append(mean if most == 32 else np.append(mean, 0).reshape(3, 11).sum(0))
    scorer = choose_scorer(model, 100)[0] if path == "fast" else PlainScorer(model, padding=0.9)
    worker, groups, calls = ScoringWorker(scorer, None), groups_of(PAIRS), []
    np.testing.assert_allclose(worker.read(groups)[:, 1:], expected, atol=1e-4)
    np.testing.assert_array_equal(worker.read(groups)[:, 0], worker.score(groups))
    model.model.layers[2].register_forward_pre_hook(lambda *_: calls.append(1))
    np.testing.assert_allclose(worker.read(groups, scored=False)[:, 1:], expected, atol=1e-4)
    assert not calls


def test_experts_are_left_out_of_a_load_and_then_read_a_layer_at_a_time(tmp_path):
    shape = {"num_local_experts": 3, "num_hidden_layers": 12}
    source = locate(str(save_model(tmp_path, "mixtral", **shape)))
    experts = LazyExperts(source)
    with experts.left_out():
        model = mapped(source, "fp32")
    experts.note_names(model)
    assert len(experts.names) == 24
    assert all(weight.untyped_storage().nbytes() == 4 for weight in experts.names)
    for name, expected in make_model("mixtral", **shape).named_parameters():
        assert torch.equal(experts.value(model.get_parameter(name)), expected)
        assert len(experts.layer) < 2


@pytest.mark.parametrize(
    ("reply", "budget", "packs"), [(5, 100, 1), (5, 10, 2), (5, 5, 4), (40, 100, 4)]
)
def test_a_long_prompt_is_computed_once_for_many_short_replies(reply, budget, packs):
    replies = [Reply(np.full(reply, 5 + n, np.int32), np.ones(reply, bool)) for n in range(8)]
    group = Group(0, np.full(400, 4, np.int32), replies)
    assert len(choose_scorer(make_model(), 500)[0].packs([group], budget)) == packs
