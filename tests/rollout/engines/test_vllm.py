"""The real vLLM, as .ci/install-vllm-cpu.sh builds it."""

import pytest
import torch

from prefray.cluster.actor import Actor
from prefray.config.online import GenerationConfig
from prefray.errors import PrefrayError
from prefray.model.source import locate
from prefray.rollout.engines.base import Request, Sampling
from prefray.rollout.engines.vllm import VllmEngine, gpu_share
from prefray.workers.generator import GeneratorWorker
from tests.helpers import make_model, save_model
from tests.rollout.helpers import VLLM_SHAPE, ids_of, largest_error, random_requests
from tests.workers.starts import loaded, save_start

OFTEN_ENDS = Sampling(stops=tuple(range(40)), temperature=0.8, top_p=0.95)
REQUESTS = random_requests([200, 5], max_tokens=12)  # One is longer than a block of the cache.


@pytest.fixture(scope="module")
def generator(cluster, tmp_path_factory):
    """In an actor, because vLLM changes the process that it runs in."""
    model = locate(str(save_model(tmp_path_factory.mktemp("model"), **VLLM_SHAPE)))
    actor = Actor("generator", 120, {})
    actor.create(GeneratorWorker, model, "fp32", 256, GenerationConfig(engine="vllm")).result()
    yield actor
    actor.release()


def generate(generator, requests=REQUESTS):
    return generator.call(GeneratorWorker.generate, requests, OFTEN_ENDS).result()


def update(generator, model):
    buckets = [{name: weight.detach()} for name, weight in model.named_parameters()]
    generator.call(GeneratorWorker.update, buckets, 1).result()


@pytest.mark.vllm
def test_replies_end_at_a_stop_and_depend_on_their_seed_alone(generator):
    replies = generate(generator)
    samples = [sample for each in replies for sample in each]
    assert all((x.ids[:-1] >= 40).all() and x.ended == (x.ids[-1] < 40) for x in samples)
    assert all(x.ended or len(x.ids) == 12 for x in samples) and any(x.ended for x in samples)
    assert len({tuple(x.ids) for x in samples}) == 6
    last = Request(REQUESTS[1].prompt, 12, REQUESTS[1].seeds[1:])
    assert ids_of(generate(generator, [last])) == [ids_of(replies)[1][1:]]


@pytest.mark.vllm
def test_a_long_prompt_sampled_before_an_update_follows_the_new_weights(generator):
    new = make_model(seed=1, **VLLM_SHAPE)
    assert largest_error(new, REQUESTS, generate(generator)) > 0.5
    update(generator, new)
    assert largest_error(new, REQUESTS, generate(generator)) < 1e-4


@pytest.mark.vllm
def test_it_wakes_with_an_update_in_which_only_the_tied_embedding_changed(generator):
    model = make_model(seed=2, **VLLM_SHAPE)
    update(generator, model)
    generator.call(GeneratorWorker.sleep).result()
    with torch.no_grad():
        model.get_input_embeddings().weight.mul_(-1.5)
    update(generator, model)
    assert largest_error(model, REQUESTS, generate(generator)) < 1e-4


@pytest.mark.vllm
@pytest.mark.usefixtures("cluster")
@pytest.mark.parametrize("kind", ["gemma3-adapter", "added-frozen-tokens", "replaced-tied-head"])
def test_it_samples_from_multimodal_models_and_from_adapters_that_reshape(tmp_path, kind):
    start, auto = save_start(tmp_path, kind, head_dim=32)
    actor, settings = Actor("generator", 300, {}), GenerationConfig(engine="vllm")
    try:
        actor.create(GeneratorWorker, locate(str(start)), "fp32", 256, settings).result()
        assert largest_error(loaded(start, auto, kind), REQUESTS, generate(actor)) < 1e-3
    finally:
        actor.release()


def test_on_a_shared_gpu_it_takes_room_for_its_weights_and_no_more_than_is_left():
    assert 0.35 < gpu_share(weights=0.35, room=0.6) < 0.6  # 7B in bf16, on 40 GB.
    assert gpu_share(weights=0.01, room=0.9) < 0.3 < gpu_share(weights=0.01, room=None)
    with pytest.raises(PrefrayError, match="need 35% of the GPU, and the other roles leave 30%"):
        gpu_share(weights=0.35, room=0.3)


def test_what_a_cpu_cannot_do_is_refused(model, tmp_path):
    with pytest.raises(PrefrayError, match="tensor_parallel needs GPUs"):
        VllmEngine(locate(str(model)), "fp32", 64, GenerationConfig(tensor_parallel=2))
    experts = locate(str(save_model(tmp_path, "mixtral", num_local_experts=2)))
    with pytest.raises(PrefrayError, match="mixture of experts"):
        VllmEngine(experts, "fp32", 64, GenerationConfig())
