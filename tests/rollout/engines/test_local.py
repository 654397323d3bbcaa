import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from prefray.errors import PrefrayError
from prefray.rollout.engines.base import Request, Sampling
from prefray.rollout.engines.decode import Uncached
from prefray.rollout.engines.local import TransformersEngine
from tests.helpers import make_model
from tests.rollout.helpers import ids_of, largest_error, random_requests

ENDLESS = Sampling(stops=())
OFTEN_ENDS = Sampling(stops=tuple(range(40)))
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "mistral": {"sliding_window": 8},
    "gemma2": {"sliding_window": 8, "head_dim": 8},
    "bloom": {},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {},
    "minicpm3": {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 8},
}


@pytest.fixture(scope="module")
def engine():
    return TransformersEngine(make_model())


@pytest.mark.parametrize("family", FAMILIES)
def test_log_probabilities_are_the_models_own(family):
    requests = random_requests([70, 1, 12, 33], samples=2, max_tokens=5)
    engine = TransformersEngine(make_model(family, **FAMILIES[family]))
    replies = engine.generate(requests, OFTEN_ENDS)
    assert largest_error(make_model(family, **FAMILIES[family]), requests, replies) < 1e-4
    assert engine.start.func is not Uncached or family == "mamba"


@pytest.mark.parametrize("family", FAMILIES)
def test_in_bf16_they_differ_only_by_rounding(family):
    requests = random_requests([40, 3], samples=2)
    engine = TransformersEngine(make_model(family, **FAMILIES[family]).bfloat16())
    replies = engine.generate(requests, OFTEN_ENDS)
    assert largest_error(make_model(family, **FAMILIES[family]), requests, replies) < 0.06


@given(st.lists(st.tuples(st.integers(1, 80), st.integers(1, 40)), min_size=1, max_size=3))
def test_a_reply_ends_at_its_first_stop_or_at_its_limit(engine, sizes):
    requests = [random_requests([p], 2, limit, seed=p)[0] for p, limit in sizes]
    replies = engine.generate(requests, OFTEN_ENDS)
    for request, samples in zip(requests, replies, strict=True):
        for sample in samples:
            assert (sample.ids[:-1] >= 40).all() and sample.ended == (sample.ids[-1] < 40)
            assert len(sample.ids) <= request.max_tokens
            assert sample.ended or len(sample.ids) == request.max_tokens
    assert largest_error(engine.model, requests, replies) < 1e-4


def test_a_seed_gives_one_reply_whatever_is_beside_it(engine, monkeypatch):
    requests = random_requests([5, 40, 9], max_tokens=40)
    together = ids_of(engine.generate(requests, ENDLESS))
    assert len({tuple(reply) for replies in together for reply in replies}) == 9
    last = Request(requests[2].prompt, 40, requests[2].seeds[1:])
    assert ids_of(engine.generate([last], ENDLESS)) == [together[2][1:]]
    monkeypatch.setattr(engine, "wave_tokens", 1)
    assert ids_of(engine.generate(requests, ENDLESS)) == together


def test_a_prompt_is_computed_once_and_a_short_one_is_not_padded_to_a_long_one(engine):
    fed = []
    embedding = engine.model.get_input_embeddings()
    with embedding.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].numel())):
        engine.generate(random_requests([320, 10, 10], samples=8, max_tokens=1), ENDLESS)
    assert sum(fed) <= 321 + 2 * 32


def test_a_long_prompt_may_fill_every_position_while_a_short_one_goes_on():
    model = make_model("gpt2", max_position_embeddings=32)
    requests = random_requests([30], 1, 2) + random_requests([2], 9, 30)
    replies = TransformersEngine(model).generate(requests, ENDLESS)
    assert largest_error(model, requests, replies) < 1e-4


@pytest.mark.parametrize("family", ["llama", "gpt2"])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-4), (torch.bfloat16, 0.06)])
def test_an_update_reaches_every_layer_and_the_tied_head(family, dtype, bound):
    old, new = (make_model(family, seed, tie_word_embeddings=True) for seed in (0, 1))
    engine, requests = TransformersEngine(old.to(dtype)), random_requests([140, 7])
    assert largest_error(new, requests, engine.generate(requests, ENDLESS)) > 0.3
    engine.update(({name: weight} for name, weight in new.named_parameters()), 1)
    assert largest_error(new, requests, engine.generate(requests, ENDLESS)) < bound


def test_an_update_that_leaves_out_a_weight_is_refused():
    weights = dict(make_model().named_parameters())
    del weights["model.norm.weight"]
    with pytest.raises(PrefrayError, match=r"version 3 lack model\.norm\.weight"):
        TransformersEngine(make_model()).update([weights], 3)


def test_log_probabilities_leave_out_the_temperature(engine):
    requests = random_requests([6])
    replies = engine.generate(requests, Sampling((), temperature=0.3, top_p=0.5))
    assert largest_error(engine.model, requests, replies) < 1e-4
    plain = engine.generate(requests, ENDLESS)
    assert np.mean([s.logps for s in replies[0]]) > np.mean([s.logps for s in plain[0]])
