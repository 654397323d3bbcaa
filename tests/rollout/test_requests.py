import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import GenerationConfig as ModelDefaults
from transformers import PreTrainedTokenizerFast

from prefray.config.online import GenerationConfig
from prefray.model.source import ModelSource, locate
from prefray.rollout.engines.base import Sample
from prefray.rollout.requests import RequestBuilder, stop_ids
from tests.helpers import CHATML, make_tokenizer
from tests.rollout.helpers import read_prompts


def request_builder(model, tokenizer=None, seed=0):
    settings = GenerationConfig(max_new_tokens=10)
    return RequestBuilder(settings, locate(str(model)), tokenizer or make_tokenizer(), 16, seed)


def test_seeds_differ_by_run_step_place_and_sample_and_repeat_on_a_rerun(model):
    prompts, _ = read_prompts([{"prompt": "red"}] * 2)

    def seeds(run, step):
        return [
            s for r in request_builder(model, seed=run).requests(prompts, 3, step) for s in r.seeds
        ]

    assert len({*seeds(0, 1), *seeds(0, 2), *seeds(1, 1)}) == 18
    assert seeds(0, 1) == seeds(0, 1)


def test_a_reply_fits_with_its_prompt(model):
    prompts, _ = read_prompts([{"prompt": "red"}, {"prompt": "red" + " cat" * 11}])
    assert [r.max_tokens for r in request_builder(model).requests(prompts, 2, 0)] == [10, 4]


def test_a_raw_reply_keeps_its_first_space_and_loses_its_end_marker(model):
    backend = Tokenizer(models.WordLevel({"</s>": 0, "▁red": 1, "▁cat": 2}, "</s>"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>")
    (prompt,), _ = read_prompts([{"prompt": "red"}], tokenizer)
    assert tokenizer.decode([2]) == "cat"
    for ended, text in [(True, " cat"), (False, " cat red")]:
        sample = Sample(np.array([2, 1], np.int32), np.zeros(2, np.float32), ended)
        assert request_builder(model, tokenizer).text(prompt, sample) == text


def test_a_reply_stops_at_the_end_of_text_of_a_turn_or_at_the_models_own_markers(tmp_path):
    tokenizer = make_tokenizer(CHATML.replace("</s>", "<end>"))
    assert stop_ids(ModelSource(str(tmp_path)), tokenizer) == (1, 3)
    ModelDefaults(eos_token_id=[1, 9]).save_pretrained(tmp_path)
    assert stop_ids(ModelSource(str(tmp_path)), tokenizer) == (1, 3, 9)
