"""The `deepspeed` back end: ZeRO 1, 2 and 3."""

import copy
import logging
import math
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves

from prefray.backends.base import (
    Backend,
    OptimizerStep,
    PolicySpec,
    ShardedRoot,
    make_adamw,
    set_step,
)
from prefray.errors import PrefrayError, needs_extra
from prefray.model.load import DTYPES, local_device, move_to_device
from prefray.model.score import decoder_layers
from prefray.model.towers import is_multimodal
from prefray.storage import Folder, fetched, flush, remove, staged

TAG, UNIVERSAL = "zero", "universal"


def import_deepspeed() -> Any:
    os.environ |= {"DS_ACCELERATOR": local_device().type, "LOCAL_RANK": "0"}
    logging.disable(logging.WARNING)  # It reports on every compiler and library that it lacks.
    try:
        import deepspeed
    except ImportError as error:
        raise needs_extra("deepspeed", "trainer.backend: deepspeed") from error
    finally:
        logging.disable(logging.NOTSET)
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # On a CPU it would compile a shared-memory kernel that only its inference uses.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    return deepspeed


def settings(policy: PolicySpec) -> dict[str, Any]:
    trainer = policy.trainer
    on_gpu = local_device().type == "cuda"
    # As DeepSpeed would by default. A CPU has no second stream to communicate on.
    overlaps = on_gpu and trainer.zero_stage == 3
    zero: dict[str, Any] = {"stage": trainer.zero_stage, "overlap_comm": overlaps}
    bucket = 1 << (26 if on_gpu else 22)
    zero |= {"reduce_bucket_size": bucket, "allgather_bucket_size": bucket}
    if trainer.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": torch.cuda.is_available()}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,  # The number of packs varies.
        "gradient_clipping": 0.0,  # See `Zero.before_adam`.
        "bf16": {"enabled": policy.precision == "bf16"},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,  # Its own Adam needs a compiler.
        "steps_per_print": None,
    }


class Zero(Backend):
    """Shards the optimizer's state, and by stage also gradients and weights, with DeepSpeed."""

    def __init__(self, policy: PolicySpec) -> None:
        self.deepspeed = deepspeed = import_deepspeed()
        deepspeed.init_distributed(dist_init_required=False)
        self.root, dtype, config = ShardedRoot(policy), DTYPES[policy.precision], settings(policy)
        self.model, self.why_plain = self.root.model, self.root.why_plain
        self.stage, self.ranks = config["zero_optimization"]["stage"], dist.get_world_size()
        exact = {weight: weight.data for weight in self.model.parameters() if weight.requires_grad}
        layers, experts = decoder_layers(self.model), self.root.experts
        for module in (*layers, self.root):
            move_to_device(module, dtype, dtype, experts.value)
            if self.stage == 3:
                deepspeed.zero.Init(module=module, config_dict_or_path=config, dtype=dtype)
        # Gather a layer at once. ZeRO allows that only with one call a pack, as on the fast path.
        if self.stage == 3 and layers and not self.why_plain:
            deepspeed.utils.set_z3_leaf_modules(self.model, list({type(x) for x in layers}))
            self.model.enable_input_require_grads()  # Or, under LoRA, the first is freed too soon.
        self.adamw = make_adamw(
            ((weight, value.ndim) for weight, value in exact.items()),
            policy.train.weight_decay,
        )
        self.engine = deepspeed.initialize(model=self.root, optimizer=self.adamw, config=config)[0]
        self.adamw.register_step_pre_hook(self.before_adam)
        for weight, value in exact.items():  # ZeRO makes its masters from the rounded weights.
            if value.dtype != dtype != torch.float32:
                stored = experts.value(weight) if weight in experts.names else value
                deepspeed.utils.safe_set_full_fp32_param(weight, stored.to(weight.device).float())
        # ZeRO-3 gathers the head for each call, and ranks would differ in their chunks.
        self.scorer = self.root.make_scorer(chunks_head=self.stage < 3)

    def within[T](self, work: Callable[[], T]) -> T:
        return self.engine(work)

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss)

    def step(self, step: OptimizerStep) -> float:
        self.current = step
        self.engine.step()
        return self.norm() if self.engine.was_step_applied() else math.nan

    def norm(self) -> float:
        mean = float(self.engine.optimizer._global_grad_norm)  # Set before Adam is called.
        return mean * self.ranks / (self.current.divisor or math.nan)

    def before_adam(self, *_: Any) -> None:
        """Divide and clip here, since the divisor is known only after the last pack."""
        step, norm = self.current, self.norm()
        set_step(self.adamw, step.learning_rate, step.divisor / self.ranks * step.clipping(norm))
        applies = step.applies and math.isfinite(norm)
        # With this set, the fused kernel changes nothing.
        refused = self.adamw.grad_scale.new_tensor(not applies)  # type: ignore[attr-defined]
        self.adamw.found_inf = refused  # type: ignore[attr-defined]

    def whole(self, name: str) -> Tensor:
        weight = self.model.get_parameter(name)
        if weight.requires_grad:
            return self.deepspeed.utils.safe_get_full_fp32_param(weight)
        with self.deepspeed.zero.GatheredParameters(weight):
            return weight.detach().clone()

    def save(self, folder: Folder, copies: bool) -> Callable[[], None]:
        """DeepSpeed collects the state, and its writer is replaced by one that only notes it."""
        files: dict[Path, Any] = {}

        def note(state_dict: Any, path: str) -> None:
            files[Path(path).relative_to(scratch)] = on_host(state_dict) if copies else state_dict

        self.engine.checkpoint_engine.save = note
        with tempfile.TemporaryDirectory() as scratch:
            self.engine.save_checkpoint(
                scratch, TAG, save_latest=False, exclude_frozen_parameters=True
            )

        def write() -> None:
            with staged(folder) as local:
                (local / TAG).mkdir(exist_ok=True)
                while files:
                    name, state = files.popitem()
                    torch.save(state, local / name)
                    flush(local / name)

        return write

    def load(self, folder: Folder, ranks: int) -> None:
        if ranks == self.ranks and not self.has_other_weights(folder):
            with fetched(folder, *self.own_files()) as local:
                self.engine.load_checkpoint(local, TAG, load_module_strict=False)
        else:
            with universal(folder), fetched(folder, f"{UNIVERSAL}/**/*") as local:
                self.engine._config.load_universal_checkpoint = True
                self.engine.load_checkpoint(local, UNIVERSAL, load_module_strict=False)
                self.engine._config.load_universal_checkpoint = False

    def has_other_weights(self, folder: Folder) -> bool:
        """Format 1 saved a multimodal model's towers too, which moves the bounds of each shard."""
        if not is_multimodal(self.model):
            return False
        states = f"{TAG}/{'zero_pp_rank_0_' * (self.stage == 3)}mp_rank_00_model_states.pt"
        with fetched(folder, states) as local:
            saved = torch.load(local / states, "cpu", weights_only=False, mmap=True)
        trained = sum(weight.requires_grad for weight in self.model.parameters())
        return sum(map(len, saved["param_shapes"])) != trained

    def own_files(self) -> list[str]:
        return [f"{TAG}/*zero_pp_rank_{dist.get_rank()}_*", f"{TAG}/mp_rank_*"]


def on_host(state: Any) -> Any:
    """A deep copy, with its tensors in the host's memory."""
    tensors = (leaf for leaf in tree_leaves(state) if isinstance(leaf, Tensor))
    return copy.deepcopy(state, {id(x): x.detach().to("cpu", copy=True) for x in tensors})


@contextmanager
def universal(folder: Folder) -> Iterator[None]:
    """For the block, the checkpoint also has the form that any number of ranks can read."""
    if dist.get_rank() == 0:
        with fetched(folder, f"{TAG}/*") as source, staged(folder / UNIVERSAL) as target:
            command = [sys.executable, "-m", "deepspeed.checkpoint.ds_to_universal"]
            command += ["--input_folder", str(source / TAG), "--output_folder", str(target)]
            done = subprocess.run(
                [*command, "--inject_missing_state"], capture_output=True, text=True
            )
            if done.returncode:
                raise PrefrayError(f"DeepSpeed could not reshard it: {done.stderr[-1000:]}")
    dist.barrier()
    yield
    dist.barrier()
    if dist.get_rank() == 0:
        remove(folder / UNIVERSAL)
