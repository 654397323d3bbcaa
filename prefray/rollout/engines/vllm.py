"""The vLLM engine. It is updated through vLLM's own weight-update calls."""

import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.multiprocessing.reductions import reduce_tensor

from prefray.config import LoraConfig
from prefray.config.online import GenerationConfig
from prefray.errors import ActorLost, PrefrayError, explained
from prefray.model import lora
from prefray.model.export import Weights, as_stored
from prefray.model.load import DTYPES, Precision, skeleton
from prefray.model.source import PEFT_PREFIX, ModelSource
from prefray.model.towers import is_within, output_head, path_of, renaming, towers
from prefray.model.weights import is_tied, unties
from prefray.rollout.engines.base import Engine, Request, Sample, Sampling

SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # Weights are handed over by reference.
}
CPU_SETTINGS = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # The other roles have threads on these cores too.
    "TORCHDYNAMO_DISABLE": "1",
    "CUDA_VISIBLE_DEVICES": "-1",  # vLLM takes an empty list for GPUs that are yet to come.
}
CPU_CACHE_BYTES = 1 << 30
RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The sizes in which vLLM sets aside room for an adapter."""
OWN_GPU = 0.85
SHARED_CACHE = 0.25
"""The share of a GPU that vLLM takes besides its weights, where other roles use that GPU too."""


@contextmanager
def parts_needed() -> Iterator[None]:
    """With tensor parallelism vLLM has processes of its own, whose loss is the generator's."""
    try:
        yield
    except RuntimeError as error:
        if "Executor failed" in str(error) or "cancelled" in str(error):
            raise ActorLost("one of vLLM's processes died") from error
        raise


class VllmEngine(Engine):
    """Samples with vLLM, in this process."""

    def __init__(
        self,
        model: ModelSource,
        precision: Precision,
        max_length: int,
        config: GenerationConfig,
        gpu_room: float | None = None,
        new: LoraConfig | None = None,
    ) -> None:
        on_gpu, self.parts = torch.cuda.is_available(), config.tensor_parallel
        if self.parts > 1 and not on_gpu:
            raise PrefrayError("tensor_parallel needs GPUs, and the generator has none")
        if model.quantize:
            raise PrefrayError("vLLM cannot hold the same nf4 base; set engine: transformers")
        if model.quantisation:
            raise PrefrayError(
                f"vLLM would keep the weights of {model.name} quantised, and the trainer's are not;"
                " set engine: transformers"
            )
        with torch.device("meta"):
            self.model = skeleton(model, precision)
            self.whole = model.whole_class.from_config(
                model.config(), trust_remote_code=model.trusted
            )
        lora.adapt(self.model, model, new)
        self.serves_adapter = bool(new)
        self.adapter: Any = None
        self.tied = is_tied(self.model) and not unties(self.model)
        if not on_gpu and any(".experts." in name for name in self.model.state_dict()):
            raise PrefrayError(  # It lays out the experts' weights only when it first loads them.
                "on a CPU, vLLM gives wrong results once a mixture of experts has been updated;"
                " set engine: transformers"
            )
        os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")
        os.environ.update(SETTINGS if on_gpu else SETTINGS | CPU_SETTINGS)
        hardware: dict[str, Any] = {"enable_sleep_mode": gpu_room is not None}
        if on_gpu:
            size = self.model.num_parameters() * DTYPES[precision].itemsize / self.parts
            weights = size / torch.cuda.get_device_properties(0).total_memory
            hardware["gpu_memory_utilization"] = config.gpu_memory or gpu_share(weights, gpu_room)
        else:
            hardware = {
                "gpu_memory_utilization": 0.1,  # There it is a share of the RAM, that must be free.
                "kv_cache_memory_bytes": CPU_CACHE_BYTES,
                "enforce_eager": True,
            }
        if new:
            rank = new.rank or new.DEFAULT_RANK
            hardware |= {
                "enable_lora": True,
                "max_lora_rank": min([r for r in RANKS if r >= rank] or [rank]),
            }
        with explained(f"vLLM cannot start on {model.name}", Exception):
            from vllm import LLM

            self.llm = LLM(
                model.name,
                dtype=DTYPES[precision],
                max_model_len=max_length,
                skip_tokenizer_init=True,
                language_model_only=True,  # Its towers would need the tokenizer.
                use_tqdm_on_load=False,
                generation_config="vllm",  # Not the sampling settings that came with the model.
                tensor_parallel_size=self.parts,
                distributed_executor_backend="uni" if self.parts == 1 else "mp",
                weight_transfer_config={"backend": "inproc" if self.parts == 1 else "ipc"},
                **model.options,
                **hardware,
                **self.reshaping(model),
            )
            self.llm.init_weight_transfer_engine({"init_info": {}})
        self.asleep = False

    def reshaping(self, source: ModelSource) -> dict[str, Any]:
        """An adapter may add tokens or untie the head. The weights then come with the update."""
        if not (source.resizes or unties(self.model)):
            return {}
        config = self.whole.config
        tying = {"tie_word_embeddings": self.tied}
        shape = tying | {"vocab_size": config.get_text_config().vocab_size}
        changes = tying | {"text_config": shape} if "text_config" in config.sub_configs else shape
        return {"load_format": "dummy", "hf_overrides": changes}

    @parts_needed()
    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[list[Sample]]:
        from vllm import SamplingParams

        # The prefix cache computes a prompt once for all its replies.
        prompts = [{"prompt_token_ids": r.prompt.tolist()} for r in requests for _ in r.seeds]
        settings = [
            SamplingParams(
                seed=seed,
                max_tokens=request.max_tokens,
                temperature=sampling.temperature,
                top_p=sampling.top_p,
                stop_token_ids=list(sampling.stops),
                ignore_eos=True,  # `stops` has the whole list.
                logprobs=0,
                detokenize=False,
            )
            for request in requests
            for seed in request.seeds
        ]
        outputs = self.llm.generate(prompts, settings, use_tqdm=False, lora_request=self.adapter)
        samples = (sample_of(output.outputs[0], sampling) for output in outputs)
        return [list(itertools.islice(samples, len(request.seeds))) for request in requests]

    @parts_needed()
    def update(self, buckets: Iterable[Weights], version: int) -> None:
        (self.replace_adapter if self.serves_adapter else self.replace_weights)(buckets, version)
        if not self.llm.reset_prefix_cache():
            raise PrefrayError(
                "vLLM could not clear its cache after a weight update; run the command again, or"
                " set online.engine=transformers"
            )

    def replace_adapter(self, buckets: Iterable[Weights], version: int) -> None:
        """vLLM reads an adapter from a folder, and keeps it by its number."""
        from vllm.lora.request import LoRARequest

        self.wake()
        weights = {name: w.to("cpu", copy=True) for bucket in buckets for name, w in bucket.items()}
        named = {PEFT_PREFIX + k: w for k, w in lora.adapter_weights(self.model, weights).items()}
        number = self.adapter.lora_int_id if self.adapter else 0
        with tempfile.TemporaryDirectory() as folder:
            lora.save_adapter(named, self.model.peft_config[lora.NAME], Path(folder))
            if number:
                self.llm.llm_engine.remove_lora(number)
            self.adapter = LoRARequest(f"update-{version}", number + 1, folder)
            self.llm.llm_engine.add_lora(self.adapter)

    def replace_weights(self, buckets: Iterable[Weights], version: int) -> None:
        if self.asleep:
            self.llm.wake_up(tags=["weights"])
        self.llm.start_weight_update()
        renamed, skipped = renaming(self.model, self.whole), towers(self.whole)
        head = path_of(self.model, output_head(self.model))
        for bucket in buckets:
            if self.tied and f"{head}.weight" in bucket:
                raise PrefrayError(
                    "vLLM has the model's head tied to its embeddings, and the new weights do not;"
                    " take them out of model.lora.targets, or set engine: transformers"
                )
            named = {renamed(name): weight for name, weight in bucket.items()}
            if text := {name: w for name, w in named.items() if not is_within(name, skipped)}:
                self.hand_over(as_stored(self.whole, text))
        self.llm.finish_weight_update(weight_version=str(version))
        self.wake()

    def wake(self) -> None:
        if self.asleep:
            self.llm.wake_up()
            self.asleep = False

    def hand_over(self, weights: Weights) -> None:
        if self.parts == 1:
            self.llm.update_weights({"update_info": {"weights": weights.items()}})
            return
        # Each part is a process, which opens the copy on its own GPU and takes its slice.
        gpus = {str(torch.cuda.get_device_properties(n).uuid): n for n in range(self.parts)}
        for name, weight in weights.items():
            copies = {uuid: weight.to(f"cuda:{n}").contiguous() for uuid, n in gpus.items()}
            for index in gpus.values():
                torch.cuda.synchronize(index)
            update = {
                "names": [name],
                "dtype_names": [str(weight.dtype).removeprefix("torch.")],
                "shapes": [list(weight.shape)],
                "ipc_handles": [{uuid: reduce_tensor(copy)[1] for uuid, copy in copies.items()}],
            }
            self.llm.update_weights({"update_info": update})

    def sleep(self) -> None:
        if not self.asleep:
            self.llm.sleep(level=1 if self.serves_adapter else 2)  # At 1 the host keeps the base.
            self.asleep = True


def gpu_share(weights: float, room: float | None) -> float:
    """The share of a GPU to take, given the shares that the weights need and other roles leave."""
    if room is None:
        return OWN_GPU
    if weights >= OWN_GPU * room:
        raise PrefrayError(
            f"vLLM's weights need {weights:.0%} of the GPU, and the other roles leave {room:.0%};"
            " give the generator a GPU of its own, or set model.lora"
        )
    return min(weights + SHARED_CACHE, OWN_GPU * room)


def sample_of(output: Any, sampling: Sampling) -> Sample:
    ids = output.token_ids
    logps = [found[token].logprob for token, found in zip(ids, output.logprobs, strict=True)]
    return Sample(np.array(ids, np.int32), np.array(logps, np.float32), ids[-1] in sampling.stops)
