"""Every sharded back end against one plain process, on real Ray actors."""

import itertools
import math
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

from prefray.backends.base import PolicySpec
from prefray.backends.saved import saved_masters
from prefray.cluster.actor import gather
from prefray.cluster.rendezvous import host_rendezvous, join_ranks
from prefray.cluster.request import ResourceRequest, RoleNeeds
from prefray.cluster.worker_group import WorkerGroup
from prefray.config import RoleConfig
from prefray.data.pairs import batch_of
from prefray.errors import UpdateRefused
from prefray.model.memory import MemoryPlan
from prefray.model.source import locate
from prefray.spec.models import locate_policy
from prefray.spec.objective import objective_of
from prefray.workers import exact
from prefray.workers.trainer import TrainerWorker
from tests.helpers import (
    by_pair,
    groups_of,
    make_model,
    make_pair,
    own_logps,
    random_pairs,
    relative_error,
    save_model,
)
from tests.workers.starts import loaded, save_start

pytestmark = pytest.mark.slow
LENGTHS = [(9, 5, 7), (3, 8, 2), (12, 1, 6), (5, 9, 9), (2, 4, 11), (40, 30, 3), (4, 2, 2)]
PAIRS = [replace(pair, weight=1 + pair.row % 3) for pair in random_pairs(LENGTHS)]
REFERENCE = own_logps(make_model(seed=1), PAIRS).detach().numpy()
DEEPSPEED = "trainer.backend=deepspeed trainer.zero_stage="
BACKENDS = {
    "fsdp2": "trainer.backend=torch",
    "zero1": f"{DEEPSPEED}1",
    "zero2": f"{DEEPSPEED}2",
    "zero3": f"{DEEPSPEED}3",
    "zero2-offload": f"{DEEPSPEED}2 trainer.offload=true",
    "zero3-offload": f"{DEEPSPEED}3 trainer.offload=true",
}
every_backend = pytest.mark.parametrize("backend", BACKENDS.values(), ids=BACKENDS)
SPLIT = ("fsdp2", "zero3")
split_weights = pytest.mark.parametrize("backend", [BACKENDS[name] for name in SPLIT], ids=SPLIT)
LORA = "model.lora.rank=3"


@pytest.fixture(scope="module")
def workers(cluster):
    """Ranks that outlive their trainers, since starting a process takes longer than a test."""
    roles = []

    @cache
    def of(ranks):
        request = ResourceRequest(
            RoleNeeds("trainer", RoleConfig(workers=ranks, cpus=0.01), 0), 0.01, 0
        )
        roles.append(workers := WorkerGroup(request, wait=60, timeout=240))
        rendezvous = workers.actors[0].run(host_rendezvous).result()
        gather([a.run(join_ranks, rendezvous, n, ranks, 240) for n, a in enumerate(workers.actors)])
        return workers

    yield of
    for workers in roles:
        workers.release()


@pytest.fixture
def trainer(workers, config):
    """Makes a function that calls a method on all ranks; with no ranks, on one plain process."""

    def make(ranks, overrides="", precision="fp32", budget=30, recompute=False, loss=None):
        settings = config(f"trainer.workers={ranks or 1}", *overrides.split())
        policy = PolicySpec.of(settings, locate_policy(settings), precision, 1024)
        arguments = policy, objective_of(settings, loss)
        if not ranks:
            role = TrainerWorker(*arguments)
            return lambda method, *args: method(role, *args)
        gather(workers(ranks).create(TrainerWorker, *arguments))
        gather(workers(ranks).call(TrainerWorker.apply_plan, MemoryPlan(budget, recompute)))
        return lambda method, *args: gather(workers(ranks).call(method, *args))[0]

    return make


def updates(call, rate=1e-2):
    """Uneven packs, then a batch of one pair, which leaves the other ranks only filler."""
    steps = [
        call(TrainerWorker.step, batch_of(PAIRS[:count]), REFERENCE[:count], rate)
        for count in (7, 1, 7)
    ]
    return [step.metrics[name] for step in steps for name in ("loss", "grad_norm")]


def weights(call):
    groups = call(lambda role: [{k: v.clone() for k, v in g.items()} for g in role.named_weights()])
    named = {name: weight for group in groups for name, weight in group.items()}
    return torch.cat([named[name].flatten().float() for name in sorted(named)])


@every_backend
@pytest.mark.parametrize("settings", ["train.weight_decay=0.5", f"loss.type=drdpo {LORA}"])
def test_ranks_match_one_process(trainer, backend, settings):
    plain, sharded = trainer(0, settings), trainer(2, f"{backend} {settings}")
    assert updates(sharded) == pytest.approx(updates(plain), rel=1e-4)
    assert sharded(TrainerWorker.plain_path_reason) is None
    np.testing.assert_allclose(
        by_pair(partial(sharded, TrainerWorker.score), PAIRS),
        by_pair(partial(plain, TrainerWorker.score), PAIRS),
        1e-4,
    )
    assert relative_error(weights(sharded), weights(plain)) < 1e-4


@split_weights
def test_qlora_states_the_base_and_replies_match_one_process(trainer, backend):
    settings, groups = f"{LORA} model.quantize=nf4", groups_of(PAIRS)
    plain, sharded = trainer(0, settings), trainer(2, f"{backend} {settings}")
    start = plain(TrainerWorker.read, groups)
    assert updates(sharded) == pytest.approx(updates(plain), rel=1e-4)
    np.testing.assert_allclose(sharded(TrainerWorker.read_base, groups), start, atol=1e-4)
    asked = [pair.prompt for pair in PAIRS[:3]], 6, [1]
    np.testing.assert_equal(
        sharded(TrainerWorker.reply, *asked), plain(TrainerWorker.reply, *asked)
    )
    assert updates(sharded) == pytest.approx(updates(plain), rel=1e-4)
    assert relative_error(weights(sharded), weights(plain)) < 1e-4


@pytest.mark.parametrize("backend", ["fsdp2", "zero2", "zero3"])
@pytest.mark.parametrize("lora", ["", LORA])
def test_a_save_has_the_weights_of_its_start_and_one_process_can_read_them(
    trainer, tmp_path, backend, lora
):
    sharded = trainer(2, f"{BACKENDS[backend]} {lora}", "bf16")
    updates(sharded)
    expected = sharded(lambda role: {k: v.clone() for k, v in role.adapter().items()})
    sharded(lambda role: setattr(role, "write", role.begin_save(tmp_path / "saved")))
    updates(sharded)
    sharded(lambda role: role.write())
    with saved_masters(tmp_path / "saved") as master:
        assert all(torch.equal(master(name), weight) for name, weight in expected.items())


@pytest.mark.parametrize(
    ("ranks", "backend"), [(3, "fsdp2"), (3, "zero2"), (3, "zero3"), (1, "zero3")]
)
def test_other_counts_match_too_and_with_recomputing(trainer, ranks, backend):
    sharded = trainer(ranks, BACKENDS[backend], recompute=True)
    assert updates(sharded) == pytest.approx(updates(trainer(0)), rel=1e-4)


@every_backend
@pytest.mark.parametrize("signal", [0, 7])
def test_the_signal_may_be_in_any_pack(trainer, backend, signal):
    pairs = [replace(p, weight=float(p.row == signal)) for p in random_pairs([(9, 5, 7)] * 8)]
    arguments = (TrainerWorker.step, batch_of(pairs), np.zeros((8, 2), np.float32), 1e-3)
    norm = trainer(2, backend, budget=20)(*arguments).metrics["grad_norm"]
    assert norm == pytest.approx(trainer(0)(*arguments).metrics["grad_norm"], rel=1e-4)


@split_weights
@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_group_may_span_ranks(trainer, tmp_path, backend, family):
    """Five replies leave a part of one, which the plain path must keep in step with the rest."""
    start = f"model.name={save_model(tmp_path / family, family)}"
    replies = [[first] * 9 for first in range(5, 10)]
    batch = batch_of([make_pair([4] * 9, *two) for two in itertools.combinations(replies, 2)])
    arguments = (TrainerWorker.step, batch, np.zeros((10, 2), np.float32), 1e-3)
    plain, sharded = trainer(0, start), trainer(2, f"{backend} {start}")
    for _ in range(2):
        assert sharded(*arguments).metrics == pytest.approx(plain(*arguments).metrics, rel=1e-3)


@split_weights
@pytest.mark.parametrize("loss", ["sft", "kto"])
def test_single_replies_match_one_process(trainer, backend, loss):
    pairs, labels = batch_of(PAIRS), np.arange(7) % 2.0
    batch = replace(pairs, reply_numbers=pairs.reply_numbers[:, :1], labels=labels).take(range(7))
    arguments = (TrainerWorker.step, batch, REFERENCE[:, :1], 1e-3)
    plain, sharded = trainer(0, f"loss.type={loss}"), trainer(2, f"{backend} loss.type={loss}")
    for _ in range(2):
        assert sharded(*arguments).metrics == pytest.approx(plain(*arguments).metrics, rel=1e-4)


@split_weights
@pytest.mark.parametrize("lora", ["", LORA])
def test_a_reward_model_matches_one_process_and_its_export(trainer, tmp_path, backend, lora):
    settings = f"model.head=reward loss.type=ipo loss.beta=0.1 {lora}"
    plain, sharded = trainer(0, settings), trainer(2, f"{backend} {settings}")
    assert updates(sharded, 1e-3) == pytest.approx(updates(plain, 1e-3), rel=1e-3)
    sharded(TrainerWorker.export, tmp_path / "out")
    ids = torch.tensor(np.append(PAIRS[0].prompt, PAIRS[0].chosen.ids))[None].long()
    reward = AutoModelForSequenceClassification.from_pretrained(tmp_path / "out")(ids).logits.item()
    assert by_pair(partial(sharded, TrainerWorker.score), PAIRS)[0, 0] == pytest.approx(
        reward, 1e-4
    )


@every_backend
def test_bf16_keeps_exact_masters_and_tiny_steps(trainer, backend):
    start, sharded = weights(trainer(0)), trainer(2, backend, "bf16")
    assert torch.equal(weights(sharded), start)
    assert updates(sharded, 5e-7) == pytest.approx(updates(trainer(0), 5e-7), rel=0.05)
    assert 5e-7 < (weights(sharded) - start).abs().quantile(0.9) < 2e-6
    long = random_pairs([(900, 8, 8)])  # Rounded rotary frequencies would show here.
    plain = trainer(0, precision="bf16")
    np.testing.assert_allclose(
        by_pair(partial(sharded, TrainerWorker.score), long),
        by_pair(partial(plain, TrainerWorker.score), long),
        2e-3,
    )


@every_backend
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_refused_or_empty_gradient_leaves_the_run_able_to_go_on(trainer, backend, precision):
    sharded, broken = trainer(2, f"{backend} loss.type=hinge", precision), REFERENCE.copy()
    start, broken[2, 0] = weights(sharded), math.nan
    with pytest.raises(UpdateRefused, match=r"not finite on row 2\."):
        sharded(TrainerWorker.step, batch_of(PAIRS), broken, 1e-2)
    satisfied = REFERENCE + np.float32([0, 1e4])
    assert sharded(TrainerWorker.step, batch_of(PAIRS), satisfied, 1e-2).metrics["grad_norm"] == 0
    assert torch.equal(weights(sharded), start)
    assert math.isfinite(
        sharded(TrainerWorker.step, batch_of(PAIRS), REFERENCE, 1e-2).metrics["grad_norm"]
    )


@split_weights
@pytest.mark.parametrize(
    ("family", "shape", "path"),
    [
        ("mamba", {"state_size": 4}, "plain"),
        ("bloom", {}, "plain"),
        ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "head_dim": 8}, "fast"),
        ("gemma2", {"head_dim": 8, "num_hidden_layers": 4, "sliding_window": 6}, "fast"),
    ],
)
@pytest.mark.parametrize("recompute", [False, True])
def test_other_architectures_stored_in_bf16(
    trainer, tmp_path, backend, family, shape, path, recompute
):
    folder = save_model(tmp_path / family, family, **shape)
    make_model(family, **shape).bfloat16().save_pretrained(folder)
    plain, sharded = (
        trainer(0, f"model.name={folder}"),
        trainer(2, f"{backend} model.name={folder}", recompute=recompute),
    )
    assert updates(sharded, 1e-3) == pytest.approx(updates(plain, 1e-3), rel=1e-4)
    assert (sharded(TrainerWorker.plain_path_reason) is None) == (path == "fast")
    sharded(TrainerWorker.export, tmp_path / "out")
    exported = own_logps(AutoModelForCausalLM.from_pretrained(tmp_path / "out"), PAIRS)
    np.testing.assert_allclose(
        exported.detach(), by_pair(partial(sharded, TrainerWorker.score), PAIRS), 1e-4
    )


@split_weights
@pytest.mark.parametrize("lora", ["", LORA, f"{LORA} model.lora.merge=true"])
def test_an_export_gives_the_trainers_scores(trainer, tmp_path, backend, lora):
    base = save_model(tmp_path / "tied", tie_word_embeddings=True)
    sharded = trainer(2, f"{backend} {lora} model.name={base}")
    updates(sharded)
    sharded(TrainerWorker.export, tmp_path / "out")
    loaded = AutoModelForCausalLM.from_pretrained(base if lora == LORA else tmp_path / "out")
    if lora == LORA:
        loaded = PeftModel.from_pretrained(loaded, tmp_path / "out")
    assert loaded.get_input_embeddings().weight is loaded.get_output_embeddings().weight
    np.testing.assert_allclose(
        own_logps(loaded, PAIRS).detach(),
        by_pair(partial(sharded, TrainerWorker.score), PAIRS),
        1e-5,
    )


@split_weights
@pytest.mark.parametrize(
    ("kind", "lora"),
    [
        *((kind, "") for kind in ("gemma3", "qwen3_5", "added-tokens", "saved-embeddings")),
        *((kind, "model.lora.merge=true") for kind in ("mistral3-adapter", "trained-tokens")),
        ("tied", "model.lora.targets=[lm_head] model.lora.merge=true"),
    ],
)
def test_every_kind_of_start_exports_what_was_trained(trainer, tmp_path, backend, kind, lora):
    start, auto = save_start(tmp_path, kind)
    plain = trainer(0, f"{lora} model.name={start}")
    sharded = trainer(2, f"{backend} {lora} model.name={start}")
    assert updates(sharded, 1e-3) == pytest.approx(updates(plain, 1e-3), rel=1e-3)
    sharded(TrainerWorker.export, tmp_path / "out")
    exported = own_logps(loaded(tmp_path / "out", auto, kind), PAIRS).detach()
    np.testing.assert_allclose(
        exported, by_pair(partial(sharded, TrainerWorker.score), PAIRS), 1e-5
    )


@split_weights
@pytest.mark.parametrize("lora", ["", LORA, f"{LORA} model.lora.merge=true"])
def test_ranks_in_bf16_can_score_as_their_export_does(trainer, model, tmp_path, backend, lora):
    sharded = trainer(2, f"{backend} {lora}", "bf16")
    updates(sharded, 1e-3)
    sharded(TrainerWorker.export, tmp_path / "out")
    exported = own_logps(loaded(tmp_path / "out", AutoModelForCausalLM), PAIRS).detach()
    assert sharded(exact.hold, locate(str(model)), True)
    for count in (7, 1):
        np.testing.assert_allclose(
            by_pair(partial(sharded, exact.score), PAIRS[:count]), exported[:count], 1e-5
        )


@every_backend
@pytest.mark.parametrize(("lora", "precision"), [("", "bf16"), (LORA, "fp32")])
def test_the_same_ranks_resume_bit_for_bit(trainer, tmp_path, backend, lora, precision):
    first = trainer(2, f"{backend} {lora}", precision)
    updates(first)
    first(TrainerWorker.save, tmp_path / "saved")
    expected = updates(first), weights(first)
    second = trainer(2, f"{backend} {lora}", precision)
    second(TrainerWorker.load, tmp_path / "saved", 3, 2)
    assert updates(second) == expected[0]
    assert torch.equal(weights(second), expected[1])


@pytest.mark.parametrize(
    ("backend", "before", "after", "lora"),
    [
        ("fsdp2", 2, 3, ""),
        ("fsdp2", 2, 0, LORA),
        ("fsdp2", 0, 2, ""),
        ("zero2", 2, 3, ""),
        ("zero2", 3, 1, LORA),
        ("zero3", 3, 2, ""),
        ("zero3", 2, 3, LORA),
    ],
)
def test_other_ranks_resume_too(trainer, tmp_path, backend, before, after, lora):
    settings = f"{BACKENDS[backend]} {lora} train.weight_decay=0.5"
    first = trainer(before, settings)
    updates(first)
    first(TrainerWorker.save, tmp_path / "saved")
    second = trainer(after, settings)
    second(TrainerWorker.load, tmp_path / "saved", 3, before or 1)
    assert updates(second) == pytest.approx(updates(first), rel=1e-4)
    assert relative_error(weights(second), weights(first)) < 1e-4
    # A resharded run must be able to save and resume in its turn.
    second(TrainerWorker.save, tmp_path / "again")
    expected, third = updates(second), trainer(after, settings)
    third(TrainerWorker.load, tmp_path / "again", 6, after or 1)
    assert updates(third) == expected
