import itertools
import sys

import pytest

import prefray
from prefray.errors import PrefrayError
from prefray.spec.run import prepare_run
from tests.helpers import text_rows, write_jsonl
from tests.rollout.helpers import letters

ALONE = [{"prompt": row["prompt"]} for row in text_rows(20)]


def spec(config, *overrides, rows=ALONE, held_out=None):
    return prepare_run(config("online={}", *overrides), rows, held_out, letters)


def test_the_batch_size_counts_pairs(config):
    assert spec(config, "train.batch_size=12").steps == 2
    assert spec(config, "train.batch_size=12", "online.pairs=all").steps == 10
    with pytest.raises(PrefrayError, match=r"batch_size is 4.*one gives 6 pairs"):
        spec(config, "train.batch_size=4", "online.pairs=all")


def test_held_out_rows_give_distinct_prompts_and_pairs_if_they_have_replies(config):
    found = spec(config, held_out=iter(text_rows(3, seed=1) * 2))
    assert (len(found.generation.held_out), len(found.eval)) == (3, 6)
    found = spec(config, "data.eval_share=0.5", "online.eval_prompts=4")
    assert (len(found.generation.held_out), found.eval) == (4, None)


def test_the_offline_share_is_steady_resumes_and_has_no_held_out_prompt(config):
    overrides = ("train.batch_size=12", "online.offline_share=0.25", "data.eval_share=0.2")
    found = spec(config, *overrides, rows=text_rows(10))

    def rows(after, steps):
        batches = itertools.islice(found.offline_share.after(after), steps)
        return [batch.rows for batch in batches]

    drawn = list(itertools.chain(*rows(0, 8)))
    assert sorted(drawn) == sorted(found.train.column("row").tolist() * 3)
    assert rows(5, 3) == rows(0, 8)[5:]


def test_offline_pairs_may_come_from_another_file_and_must_exist(config, tmp_path):
    path = write_jsonl(tmp_path / "pairs.jsonl", text_rows(5, seed=1))
    found = spec(config, "online.offline_share=0.5", f"online.offline_data={path}")
    assert found.report["offline"]["pairs"] == 5
    with pytest.raises(PrefrayError, match="no usable pair"):
        spec(config, "online.offline_share=0.5")


def test_the_judges_code_and_every_column_of_the_prompts_identify_a_run(config, tmp_path):
    def digests(source="score = 1", answer=1, held_out="red"):
        (tmp_path / "rewards.py").write_text(source)
        settings = config(f"online.judge.path={tmp_path}/rewards.py:score")
        rows = [{"prompt": "blue", "answer": answer}]
        return set(prepare_run(settings, rows, [{"prompt": held_out}]).digests.items())

    assert digests() == digests()
    for change in ({"source": "score = 2"}, {"answer": 2}, {"held_out": "green"}):
        assert len(digests(**change) - digests()) == 1


def test_what_would_have_no_effect_or_is_not_installed_is_refused(config, monkeypatch):
    with pytest.raises(PrefrayError, match="judge= has no effect"):
        prepare_run(config(), text_rows(4), None, letters)
    with pytest.raises(PrefrayError, match="win_rate has no effect"):
        prepare_run(config("eval.win_rate={}"), text_rows(4), None, letters)
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(PrefrayError, match=r"pip install.*\[vllm\]"):
        spec(config, "online.engine=vllm")


def test_check_shows_the_prompts_and_places_every_role(config, capsys):
    from prefray.report.check import show_check

    result = prefray.check(config("online={}"), train_data=ALONE, judge=letters)
    assert list(result["placement"]) == ["trainer", "reference", "generator", "judge"]
    show_check(result)
    shown = capsys.readouterr().out
    assert "20 usable prompts" in shown and ALONE[0]["prompt"] in shown and "chosen" not in shown
