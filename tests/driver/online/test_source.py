"""Online runs, through `prefray.train` and a real Ray."""

import json
import os
import signal
import time
from pathlib import Path

import pytest
import ray
import torch
from safetensors.torch import load_file

import prefray
from prefray.driver.online import sampler
from prefray.driver.online.source import OnlineSource
from prefray.errors import PrefrayError
from prefray.rundir.identity import contents
from prefray.rundir.open_run import refuse_another_run
from prefray.rundir.output import Output
from prefray.spec.run import prepare_run
from tests.helpers import decoded, read_metrics, save_model, text_rows
from tests.rollout.helpers import VLLM_SHAPE, letters

pytestmark = pytest.mark.usefixtures("cluster")
QUICK = ("train.batch_size=4", "train.learning_rate=1e-2", "online.max_new_tokens=6")
PROMPTS = [{"prompt": row["prompt"]} for row in text_rows(200)]


def journal(output, name):
    return [json.loads(line) for line in (output / f"{name}.jsonl").read_text().splitlines()]


def untimed(output):
    return [
        {name: value for name, value in line.items() if name != "time" and "busy/" not in name}
        for line in read_metrics(output)
    ]


@pytest.fixture(scope="module")
def learned(model, tmp_path_factory):
    """A run at the default staleness. Returns its folder, and what went on during update 1."""
    folder = tmp_path_factory.mktemp("learned")
    calls, seen = folder / "calls", []

    def judge(prompts, replies):
        with calls.open("a") as file:
            file.write(".")
        return letters(prompts, replies)

    def hold_up_the_driver(line):
        deadline = time.monotonic() + 60
        while line["step"] == 1 and len(calls.read_text()) < 2 and time.monotonic() < deadline:
            time.sleep(0.01)
        seen.append(len(calls.read_text()))

    base = {"output": folder / "output", "cache_dir": None, "model": {"name": model}}
    overrides = ("model.precision=fp32", "data.eval_share=0.2", "eval.every=20", "loss.type=dpo")
    config = prefray.load_config(base, [*QUICK, *overrides])
    prefray.train(config, train_data=PROMPTS, judge=judge, callbacks=[hold_up_the_driver])
    return folder / "output", seen[0]


def test_the_policy_learns_to_please_the_judge(learned):
    lines = read_metrics(learned[0])
    result = json.loads((learned[0] / "summary.json").read_text())["eval"]
    assert "<svg" in (learned[0] / "report.html").read_text()
    assert result["win_rate_low"] > 0.6 and result["score"] > result["start_score"]
    assert result["prompts"] == 40 and result["win_rate"] == lines[-1]["eval/win_rate"]
    assert [line["step"] for line in lines if "eval/win_rate" in line] == [20, 40]
    assert abs(lines[0]["online/kl"]) < 1e-4 and sum(x["online/kl"] for x in lines[-5:]) > 5


def test_the_next_batch_is_judged_meanwhile_and_is_one_update_stale(learned):
    output, judged_after_one_update = learned
    lines = read_metrics(output)
    assert judged_after_one_update == 2
    assert [line["online/staleness"] for line in lines] == [0] + [1] * 39
    assert lines[0]["online/logprob_gap"] < 1e-5 < lines[5]["online/logprob_gap"]
    roles = ("generator", "judge", "reference", "trainer", "transfer")
    assert all(lines[5][f"busy/{role}"] > 0 for role in roles)


def test_offline_training_reads_the_saved_pairs(learned):
    rows = journal(learned[0], "pairs")
    assert len(rows) == sum(line["pairs"] for line in read_metrics(learned[0]))
    assert all(row["prompt"] == PROMPTS[row["row"]]["prompt"] for row in rows)
    assert all(a > b for a, b in (letters(None, [x["chosen"], x["rejected"]]) for x in rows))
    texts = [(p + a, p + b) for p, a, b in decoded(learned[0] / "pairs.jsonl")]
    assert texts == [
        tuple(f"{row['prompt']}{row[side]}</s>" for side in ("chosen", "rejected")) for row in rows
    ]


def test_sample_replies_are_kept_and_held_out_prompts_are_not_trained_on(learned):
    samples = journal(learned[0], "samples")
    assert all(x["scores"] == letters(None, x["replies"]) for x in samples)
    assert [x["step"] for x in samples if x["kind"] == "train"] == list(range(1, 41))
    early, late = ([x for x in samples if (x["kind"], x["step"]) == ("eval", n)] for n in (20, 40))
    assert [x["replies"][1] for x in early] == [x["replies"][1] for x in late]
    assert not {x["row"] for x in late} & {x["row"] for x in journal(learned[0], "pairs")}


def test_a_finished_run_is_not_taken_for_one_with_another_judge(learned):
    with pytest.raises(PrefrayError, match="the judge changed"):
        prefray.train(learned[0] / "config.yaml", train_data=PROMPTS, judge=letters)


def test_ties_make_no_update_and_a_judge_that_keeps_failing_stops_the_run(config, tmp_path):
    class Tiring:
        calls = 0

        def __call__(self, prompts, replies):
            self.calls += 1
            if self.calls > 3:
                raise ConnectionError("the rater went home")
            return [1] * len(replies) if self.calls == 2 else letters(prompts, replies)

    settings = config(*QUICK, "loss.type=simpo", "train.warmup=0", "online.max_staleness=0")
    with pytest.raises(PrefrayError, match=r"3 batches in a row.*the rater went home"):
        prefray.train(settings, train_data=PROMPTS, judge=Tiring)
    lines = read_metrics(tmp_path / "output")
    counts = [(x["pairs"], x["online/ties"], x["online/failed"]) for x in lines]
    assert counts == [(4, 0, 0), (0, 4, 0), (4, 0, 0), (0, 0, 16), (0, 0, 16)]
    assert lines[1]["loss"] is None and lines[2]["online/logprob_gap"] < 1e-5
    assert (tmp_path / "output/checkpoints/step-5/state.json").exists()
    mended = prepare_run(settings, PROMPTS, None, letters)
    output = Output(settings.output)
    with output.opened():  # It raises if the run could not go on with a mended judge.
        refuse_another_run(output, mended, contents(mended))


MIXED = (
    *("train.batch_size=8", "train.max_steps=6", "data.eval_share=0.2", "eval.every=2"),
    *("online.samples=3", "online.pairs=all", "online.offline_share=0.25", "online.workers=2"),
    *("online.max_staleness=0", "loss.type=cdpo"),
)


def kill(role, monkeypatch, after):
    """A callback that ends one of a role's processes after an update."""
    sources, start = [], OnlineSource.batches
    monkeypatch.setattr(OnlineSource, "batches", lambda self: sources.append(self) or start(self))

    def callback(line):
        if line["step"] == after:
            ray.kill(sources[-1].sampler.roles[role].actors[-1].handle)

    return callback


@pytest.mark.slow
def test_on_policy_a_run_that_is_stopped_and_loses_a_generator_ends_the_same(
    config, tmp_path, monkeypatch
):
    def run(name, *callbacks):
        settings = config(*QUICK, *MIXED, f"output={tmp_path / name}")
        return prefray.train(settings, train_data=text_rows(12), judge=letters, callbacks=callbacks)

    def interrupt(line):
        if line["step"] == 2:
            raise KeyboardInterrupt

    whole = run("whole")
    with pytest.raises(KeyboardInterrupt):
        run("broken", interrupt)
    broken = run("broken", kill("generator", monkeypatch, after=4))

    lines = untimed(tmp_path / "whole")
    assert all(x["online/logprob_gap"] < 1e-5 and x["online/staleness"] == 0 for x in lines)
    assert max(x["pairs"] for x in lines) == 2 * 3 + 2 and "eval/accuracy" in lines[1]
    assert untimed(tmp_path / "broken") == lines
    for name in ("pairs", "samples"):
        assert journal(tmp_path / "broken", name) == journal(tmp_path / "whole", name)
    weights = [load_file(result.model_path / "model.safetensors") for result in (whole, broken)]
    assert all(torch.equal(weights[0][name], weights[1][name]) for name in weights[0])


@pytest.mark.slow
def test_batches_in_flight_when_the_judge_dies_are_generated_again(config, tmp_path):
    marker = tmp_path / "died"

    def mortal(prompts, replies):
        if PROMPTS[16]["prompt"] in prompts and not marker.exists():
            Path.touch(marker)
            os._exit(1)
        return letters(prompts, replies)

    settings = config(*QUICK, "online.max_staleness=2", "data.shuffle=false")
    prefray.train(settings, train_data=PROMPTS[:32], judge=mortal)
    lines = read_metrics(tmp_path / "output")
    assert [line["online/staleness"] for line in lines] == [0, 1, 2, 2, 0, 1, 2, 2]
    assert lines[4]["online/logprob_gap"] < 1e-5  # The new generator had the current weights.
    assert [row["row"] for row in journal(tmp_path / "output", "pairs")] == list(range(32))


@pytest.mark.slow
def test_a_signal_saves_the_run_without_waiting_for_the_judge(config, tmp_path):
    driver = os.getpid()

    def stuck(prompts, replies):
        if PROMPTS[8]["prompt"] in prompts:
            os.kill(driver, signal.SIGTERM)
            time.sleep(3600)
        return letters(prompts, replies)

    settings = config(*QUICK, "online.max_staleness=0", "data.shuffle=false", "loss.type=hinge")
    with pytest.raises(SystemExit):
        prefray.train(settings, train_data=PROMPTS, judge=stuck)
    assert (tmp_path / "output/checkpoints/step-2/state.json").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        pytest.param("trainer.workers=2 online.judge.workers=2 loss.type=ipo", id="fsdp"),
        pytest.param(
            "trainer.workers=2 trainer.backend=deepspeed model.lora.rank=4 loss.type=drdpo",
            id="zero3-lora",
        ),
        pytest.param("trainer.workers=2 model.lora.rank=4 model.quantize=nf4", id="fsdp-qlora"),
        pytest.param(
            "online.engine=vllm model.lora.rank=4 loss.type=rdpo",
            id="vllm-lora",
            marks=pytest.mark.vllm,
        ),
    ],
)
def test_taking_turns_the_generator_holds_the_trainers_weights_after_each_update(
    config, tmp_path, monkeypatch, overrides
):
    monkeypatch.setattr(sampler, "on_one_gpu", lambda *_: True)  # Then it rests between batches.
    model = save_model(tmp_path / "wide", **VLLM_SHAPE)
    steps = (
        "train.max_steps=6",
        "train.warmup=0",
        "train.schedule=constant",
        f"model.name={model}",
    )
    rows = [{"prompt": "red blue cat " * 50 + str(row)} for row in range(4)]
    prefray.train(config(*QUICK, *steps, *overrides.split()), train_data=rows, judge=letters)
    lines = read_metrics(tmp_path / "output")
    assert all(x["online/logprob_gap"] < 1e-4 and x["online/staleness"] == 0 for x in lines)
    assert max(abs(line["online/kl"]) for line in lines) > 0.1  # The weights have moved.
