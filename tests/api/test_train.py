"""Whole runs, on real Ray actors."""

import json
import math
import pickle
import random
from pathlib import Path

import pytest
import ray
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import prefray
from prefray.cluster.actor import Actor
from prefray.driver.reference_group import score_groups
from prefray.spec.run import prepare_run
from tests.api.oracle import train_with_trl
from tests.helpers import (
    assistant,
    make_model,
    own_logps,
    read_metrics,
    save_model,
    text_rows,
    user,
)
from tests.rundir.folders import snapshot

pytestmark = pytest.mark.usefixtures("cluster")
SHARED_WITH_TRL = [
    "loss",
    "grad_norm",
    "learning_rate",
    "rewards/chosen",
    "rewards/rejected",
    "rewards/margins",
    "logps/chosen",
    "logps/rejected",
]


def as_chat(row):
    replies = {side: [assistant(row[side])] for side in ("chosen", "rejected")}
    return {"prompt": [user(row["prompt"])], **replies}


def live_actors():
    return sum(a["State"] != "DEAD" for a in ray._private.state.actors().values())


@pytest.mark.parametrize("form", [dict, as_chat])
def test_ten_updates_from_the_rows_text_match_trl(config, model, tmp_path, form):
    settings = config(
        "train.batch_size=4",
        "train.learning_rate=1e-3",
        "train.weight_decay=0.5",
        "train.epochs=2",
        "trainer.tokens_per_pack=40",
    )
    rows, held_out = list(map(form, text_rows(20))), list(map(form, text_rows(11, seed=1)))
    summary, folder = prefray.train(settings, train_data=rows, eval_data=held_out)

    spec = prepare_run(settings, rows, held_out)
    in_order = [rows[index] for batch in spec.order for index in batch]
    optimizer = {"learning_rate": 1e-3, "weight_decay": 0.5, "warmup_steps": 1}
    expected = train_with_trl(model, in_order, tmp_path / "trl", batch_size=4, **optimizer)
    metrics = read_metrics(folder.parent)
    assert [(line["step"], line["pairs"]) for line in metrics] == [(n, 4) for n in range(1, 11)]
    for line, peer in zip(metrics, expected, strict=True):
        for name in SHARED_WITH_TRL:
            assert line[name] == pytest.approx(peer[name], rel=1e-4, abs=1e-5), name

    # The export is the trained model, and the evaluation is what its own forward gives.
    pairs = list(spec.eval)
    ratios = own_logps(AutoModelForCausalLM.from_pretrained(folder), pairs) - own_logps(
        make_model(), pairs
    )
    margins = 0.1 * (ratios[:, 0] - ratios[:, 1]).detach()
    assert summary["eval"]["pairs"] == 11
    assert summary["eval"]["accuracy"] == (margins > 0).double().mean() > 0.8
    assert summary["eval"]["loss"] == pytest.approx(
        -margins.sigmoid().log().mean().item(), rel=1e-5
    )
    assert [line["step"] for line in metrics if "eval/loss" in line] == [5, 10]
    assert AutoTokenizer.from_pretrained(folder).eos_token == "</s>"
    assert json.loads((folder.parent / "summary.json").read_text()) == summary
    assert (summary["steps"], summary["pairs"], summary["data"]["rows"]) == (10, 40, 20)
    assert summary["setup"]["paths"] == {"trainer": "fast", "reference": "fast"}
    recorded = prefray.load_config(folder.parent / "config.yaml")
    assert recorded.data.date
    assert recorded == prefray.load_config(
        settings, [f"data.date={recorded.data.date}", "data.eval_share=null"]
    )
    assert "<svg" in (folder.parent / "report.html").read_text()
    assert ray.is_initialized()


def margins_of_one_pair(config, *loss):
    settings = config(
        "loss.beta=0.5", "train.max_steps=300", "train.learning_rate=1e-3", "train.warmup=0", *loss
    )
    folder = prefray.train(settings, train_data=text_rows(1)).model_path.parent
    return [line["rewards/margins"] for line in read_metrics(folder)]


def test_cdpo_stops_where_p_is_one_minus_epsilon(config):
    margins = margins_of_one_pair(config, "loss.type=cdpo", "loss.epsilon=0.2")
    assert [1 / (1 + math.exp(-m)) for m in margins[-100:]] == pytest.approx([0.8] * 100, abs=1e-3)


def test_ipo_stops_where_h_is_one_over_two_beta(config):
    margins = margins_of_one_pair(config, "loss.type=ipo")
    assert [m / 0.5 for m in margins[-100:]] == pytest.approx([1 / (2 * 0.5)] * 100, abs=1e-2)


def test_dpo_does_not_stop(config):
    margins = margins_of_one_pair(config, "loss.type=dpo", "train.schedule=constant")
    assert margins == sorted(set(margins))
    assert margins[-1] > margins[-100] + 0.1 > 5


def test_the_cache_serves_sweeps_and_follows_the_weights(config, tmp_path):
    reference = save_model(tmp_path / "reference", seed=1)

    def run(name, *overrides, rows=8):
        settings = config(
            f"output={tmp_path / name}",
            f"reference.name={reference}",
            "data.shuffle=false",
            "train.batch_size=4",
            *overrides,
        )
        summary, folder = prefray.train(settings, train_data=text_rows(rows))
        pairs = prepare_run(settings, text_rows(4)).train.take(range(4))
        ratios = own_logps(make_model(), pairs) - own_logps(
            AutoModelForCausalLM.from_pretrained(reference), pairs
        )
        first = read_metrics(folder.parent)[0]["rewards/chosen"]
        assert first == pytest.approx(settings.loss.beta * ratios[:, 0].mean().item(), abs=1e-5)
        return summary["setup"]["reference_pairs_to_score"], "reference" in summary["setup"][
            "paths"
        ]

    assert run("cold", "train.epochs=2") == (8, True)
    assert run("sweep", "loss.beta=0.3") == (0, False)
    assert run("more rows", rows=10) == (2, True)
    save_model(reference, seed=2)
    assert run("new weights") == (8, True)


@pytest.mark.parametrize("own", [False, True], ids=["first", "beside"])
def test_the_reference_goes_first_or_runs_ahead_on_devices_of_its_own(config, monkeypatch, own):
    calls, send, alive = [], Actor.send, []

    def spy(actor, message, *options):
        method, *arguments = pickle.loads(message)[1]
        is_scoring = arguments and getattr(arguments[0], "func", None) is score_groups
        calls.append(("score" if is_scoring else getattr(method, "__name__", ""), id(actor)))
        if not own and [name for name, _ in calls].count("score") == 4 and is_scoring:
            actor.release()  # It is lost in the middle of its pass.
        return send(actor, message, *options)

    monkeypatch.setattr(Actor, "send", spy)
    # With CPUs of its own, the trainer starts only once the reference has given them up.
    place = "reference.workers=2" if own else "trainer.cpus=2"
    settings = config(place, "cache_dir=null", "loss.type=dpo", "train={batch_size: 1, epochs: 2}")
    prefray.train(
        settings, train_data=text_rows(8), callbacks=[lambda _: alive.append(live_actors())]
    )
    work = [name for name, _ in calls if name in ("score", "step")]
    assert len({actor for name, actor in calls if name == "score"}) == 2
    assert read_metrics(Path(settings.output))[0]["loss"] == pytest.approx(math.log(2))
    if own:
        assert work[:7] == ["score"] * 5 + ["step", "score"]
        assert (work.count("score"), alive[0], alive[-1]) == (8, 3, 1)
    else:
        assert work[-16:] == ["step"] * 16 and set(alive) == {1}
        assert 8 < work.count("score") < 12  # It does not start over.


def test_simpo_has_no_reference_and_a_callback_can_stop_it(config):
    alive = []

    def stop_at_three(metrics):
        alive.append(live_actors())
        return metrics["step"] == 3

    settings = config(
        "loss.type=simpo", "train.batch_size=2", "data.eval_share=0.25", "model.precision=bf16"
    )
    summary, folder = prefray.train(settings, train_data=text_rows(40), callbacks=[stop_at_three])
    assert alive == [1, 1, 1]
    assert (summary["steps"], summary["eval"]["pairs"]) == (3, 10)
    assert (folder / "model.safetensors").exists()


def test_a_custom_loss_trains_a_model_that_needs_the_plain_path(config, tmp_path, capfd):
    folder = save_model(tmp_path / "mamba", "mamba", state_size=4)
    settings = config(
        f"model.name={folder}", "train.max_steps=2", "train.learning_rate=1e-3", "train.warmup=0"
    )
    result = prefray.train(settings, train_data=text_rows(4), loss=lambda c: (c.margin - 3) ** 2)
    first, second = (line["loss"] for line in read_metrics(result.model_path.parent))
    assert first == pytest.approx(9)
    assert second < 8.9
    assert "takes the slower plain path, because packing changes" in capfd.readouterr().err


def test_epsilon_auto_takes_the_estimated_flip_rate(config):
    rows = text_rows(1200)
    for row in random.Random(0).sample(rows, 240):
        row["chosen"], row["rejected"] = row["rejected"], row["chosen"]
    settings = config("loss.type=cdpo", "train.learning_rate=3e-3")
    summary, folder = prefray.train(settings, train_data=rows)
    assert summary["noise"]["determined"]
    assert summary["noise"]["epsilon"] == pytest.approx(0.2, abs=0.03)
    metrics = read_metrics(folder.parent)
    assert [line["epsilon"] for line in metrics] == pytest.approx([0.2] * len(metrics), abs=0.03)


def test_a_non_finite_row_stops_the_run_and_keeps_the_last_good_weights(config, tmp_path):
    file = save_model(tmp_path / "poisoned") / "model.safetensors"
    tensors = load_file(file)
    tensors["model.embed_tokens.weight"][AutoTokenizer.from_pretrained(file.parent).encode("~")] = (
        math.nan
    )
    save_file(tensors, file)
    rows = text_rows(8)
    rows[5]["prompt"] = "~" + rows[5]["prompt"]
    settings = config(f"model.name={file.parent}", "data.shuffle=false", "train.batch_size=2")
    with pytest.raises(prefray.PrefrayError, match=r"not finite on row 5\. .*model-step-2"):
        prefray.train(settings, train_data=rows)
    saved = load_file(Path(settings.output, "model-step-2/model.safetensors"))
    assert torch.isfinite(saved["lm_head.weight"]).all()
    assert not torch.equal(saved["lm_head.weight"], tensors["lm_head.weight"])
    assert not Path(settings.output, "model").exists()

    # Without that row it starts again, and all of the first attempt is still there.
    output, first = Path(settings.output), snapshot(Path(settings.output))
    summary, _ = prefray.train(settings, train_data=rows[:5] + rows[6:])
    assert [line["step"] for line in read_metrics(output)] == [1, 2, 3, 4]
    assert summary["pairs"] == 7
    kept = snapshot(output) | snapshot(output / "backup/1")
    assert [name for name in first if first[name] != kept[name]] == []
    with pytest.raises(prefray.PrefrayError, match="holds a different run"):
        prefray.train(settings, train_data=rows[:4])


def test_an_online_run_that_never_has_a_pair_fails_and_leaves_no_model(config):
    settings = config(
        *("train.batch_size=2", "train.max_steps=2", "online.max_new_tokens=4"),
        *("loss.type=simpo", "checkpoint.every=1"),
    )
    output, prompts = Path(settings.output), [{"prompt": row["prompt"]} for row in text_rows(4)]
    with pytest.raises(prefray.PrefrayError, match=r"no batch gave a pair.*ties: [1-9]"):
        prefray.train(settings, train_data=prompts, judge=lambda _, replies: [0] * len(replies))
    assert not {"model", "summary.json", "checkpoints"} & {path.name for path in output.iterdir()}
    assert json.loads((output / "run.json").read_text())["needs_change"]


def test_damaged_weights_give_a_message_and_free_the_output(config, tmp_path):
    folder = save_model(tmp_path / "damaged")
    (folder / "model.safetensors").write_bytes(b"version https://git-lfs.github.com/spec/v1")
    with pytest.raises(prefray.PrefrayError, match="cannot load the weights of"):
        prefray.train(config(f"model.name={folder}"), train_data=text_rows(2))
    assert not (tmp_path / "output").exists()
