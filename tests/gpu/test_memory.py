"""The memory that a plan allows for, against what an update really takes."""

import gc

import pytest
import torch

from prefray.data.pairs import batch_of
from prefray.model.source import locate
from tests.helpers import make_trainer, random_pairs, save_model

pytestmark = pytest.mark.gpu
SHAPE = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 8, "head_dim": 128}
FAMILIES = {
    "llama": {},
    "gemma2": {"sliding_window": 256},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 1024},
}
LIMIT = 3 << 30


@pytest.mark.parametrize("family", FAMILIES)
def test_an_update_stays_within_its_plan(family, config, device, tmp_path, record_property):
    if device.type == "cpu":
        pytest.skip("torch counts only a GPU's memory")
    folder = save_model(tmp_path / "model", family, vocab_size=32_000, **SHAPE | FAMILIES[family])
    pairs = random_pairs([(20, 240, 240)] * 64)
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(LIMIT / torch.cuda.mem_get_info()[1])
    try:
        trainer = make_trainer(locate(str(folder)), "bf16", 1024, config("loss.type=simpo"))
        plan = trainer.plan(longest_pair=500)
        trainer.apply_plan(plan)
        planned = torch.cuda.memory_allocated() + trainer.memory.state.coming
        planned += trainer.memory.activations.peak(plan)
        for _ in range(2):
            torch.cuda.reset_peak_memory_stats()
            update = trainer.step(batch_of(pairs), torch.zeros(64, 2).numpy(), 1e-6)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    record_property("planned_gib", planned / 2**30)
    record_property("real_gib", torch.cuda.max_memory_allocated() / 2**30)
    assert update.plan == plan
    assert torch.cuda.max_memory_allocated() == pytest.approx(planned, rel=0.15)
