import os
import re
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefray.errors import PrefrayError
from prefray.report.page.chart import Axis
from prefray.report.page.read import thinned
from prefray.storage import folder_at, remove
from tests.report.folders import (
    ONLINE,
    Page,
    make_run,
    noise,
    page_of,
    rate,
    summary,
    suspect,
    updates,
)

ATTACK = (
    "\"'></title></svg></style><script>document.body.id='ran'</script>"
    "<img src=x onerror=document.body.id='ran'>{{ 7*7 }}&amp;"
)
ESTIMATE = {"noise__epsilon": 0.2, "noise__low": 0.1, "noise__high": 0.3, "noise__determined": True}


def sample(step, kind, replies, scores, prompt="Say"):
    texts = {"prompt": prompt, "replies": replies}
    return {"step": step, "kind": kind, "row": 0, "scores": scores, **texts}


def test_a_finished_run_shows_its_curves_its_noise_and_its_suspects(tmp_path):
    rates = [{"name": "ann", **rate(0.7)}, {"name": "bob", **rate(0.1)}]
    found = summary(
        eval={"accuracy": 0.875, "pairs": 40},
        noise=noise(annotators={"differ": True, "rates": rates}),
    )
    suspects = [suspect(0), suspect(1, 0.6), suspect(2, 0.1)]
    page = page_of(make_run(tmp_path, {}, found, metrics=updates(**ESTIMATE), suspects=suspects))
    assert page.charts == {"Loss", "Accuracy", "Rewards", "Flip rate", "How it settled", "Margins"}
    for words in (
        "Held-out accuracy87.5%",
        "Unexplained label noise20%95%: 18% to 22%",
        "Length biasLonger winsthe longer reply wins 61%",
        "Suspect labels2more",
        "70% (68% to 72%)",
        "What the estimate cannot tell",
        "Labelled betterrude",
    ):
        assert words in page.text


def test_an_online_run_shows_score_against_kl_and_its_last_evaluation(tmp_path):
    metrics = updates(online__kl=lambda step: step / 4, online__score=0.5, eval__win_rate=0.8)
    metrics[-1] |= {"eval/win_rate_low": 0.7, "eval/win_rate_high": 0.9, "eval/prompts": 50}
    samples = [
        sample(10, "eval", ["older", "first"], [1, 0]),
        sample(20, "eval", ["newer", "first"], [2, None]),
        sample(20, "train", ["other", "more"], [0, 1]),
    ]
    page = page_of(make_run(tmp_path, ONLINE, metrics=metrics, samples=samples))
    assert {"Score against KL", "Win rate"} <= page.charts
    assert "Trained model · score 2newer" in page.text
    assert "Starting model · score n/afirst" in page.text
    assert "older" not in page.text and "other" not in page.text


def test_with_no_evaluation_the_best_sample_stands_beside_the_worst(tmp_path):
    samples = [sample(1, "train", ["fair", "good", "poor"], [0, 3, -1])]
    text = page_of(make_run(tmp_path, ONLINE, samples=samples)).text
    assert "Best sample · score 3good" in text and "Worst sample · score -1poor" in text


def test_an_audit_needs_no_metrics(tmp_path):
    found = summary(audit={"folds": 3, "agreement": 0.8, "suspects": 7})
    page = page_of(make_run(tmp_path, {}, found, "audit, of 9 updates", suspects=[suspect()]))
    assert page.charts == {"Flip rate", "Margins"}
    assert "label audit" in page.text and "Suspect labels7more" in page.text


def test_a_killed_run_is_shown_up_to_its_last_whole_line(tmp_path):
    make_run(tmp_path, metrics=updates(5, **ESTIMATE))
    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.write(b'\0\xff\n{"step": 6, "lo')
    text = page_of(tmp_path).text
    assert "has not finished. Its record ends at update 5." in text
    assert "Length biasNot known yet" in text


@pytest.mark.parametrize("count", [0, 1])
def test_a_run_that_has_barely_begun_gets_a_page(tmp_path, count):
    page = page_of(make_run(tmp_path, metrics=updates(count)))
    assert "has not finished" in page.text
    assert ("Loss" in page.charts) == bool(count)


def test_an_undetermined_rate_says_so_and_gives_no_count_of_suspects(tmp_path):
    found = summary(noise=noise(determined=False))
    text = page_of(make_run(tmp_path, {}, found, suspects=[suspect()])).text
    assert text.count("not determined") == 1 and "Flip rate" not in text
    assert "look flipped" not in text and "Suspect labels" not in text


def test_a_model_that_loses_to_its_start_is_said_to_be_worse(tmp_path):
    lost = {"win_rate": 0.2, "win_rate_low": 0.1, "win_rate_high": 0.3, "prompts": 64}
    text = page_of(make_run(tmp_path, ONLINE, summary(eval=lost))).text
    assert "The model got worse.\nIts win rate is 20.0% (95%: 10.0% to 30.0%)" in text


def test_a_folder_with_no_run_is_refused_and_left_alone(tmp_path):
    for folder in (tmp_path, tmp_path / "absent"):
        with pytest.raises(PrefrayError, match="holds no run"):
            page_of(folder)
    assert not any(tmp_path.iterdir())


def test_a_damaged_record_is_an_error_that_names_the_folder(tmp_path):
    (tmp_path / "run.json").write_text("{")
    with pytest.raises(PrefrayError, match=f"cannot make a report of {tmp_path}"):
        page_of(tmp_path)


def test_a_run_in_an_object_store_gets_the_same_page(tmp_path):
    local = make_run(tmp_path / "run", {}, summary(), metrics=updates(), suspects=[suspect()])
    store = folder_at("memory://pages/run")
    for path in local.iterdir():
        (store / path.name).write_bytes(path.read_bytes())
    try:
        assert page_of(store).html == page_of(local).html
    finally:
        remove(store)


def test_a_long_run_gives_a_small_page_that_still_has_its_end(tmp_path):
    metrics = updates(20_001, loss=lambda step: step % 7, eval__loss=0.4, **ESTIMATE)
    suspects = [suspect(row, 1 - row / 20_000) for row in range(20_000)]
    suspects[0]["prompt"] = "start" + "x" * 1_000_000 + "end"
    page = page_of(make_run(tmp_path, {}, summary(), metrics=metrics, suspects=suspects))
    assert len(page.html) < 100_000
    assert "20,001 updates" in page.text and "About 10,000" in page.text
    assert re.search(r"startx+ \[… [\d,]+ characters cut …\] x+end", page.text)


def test_the_page_loads_neither_torch_nor_ray_nor_the_driver():
    code = "import sys, prefray.report.page; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "ray", "numpy", "prefray.driver"} & set(loaded)


def run_with_text(folder, text):
    annotators = {"differ": True, "rates": [{"name": text, **rate(0.7)}]}
    found = summary(noise=noise(annotators=annotators))
    found["data"]["skipped"] = {text: 1}
    return make_run(
        folder,
        {"model": {"name": text}},
        found,
        metrics=updates(3),
        suspects=[suspect(prompt=text, chosen=text, rejected=text, annotator=text)],
        samples=[sample(1, "eval", [text, text], [1, 0], text)],
    )


def test_users_text_adds_no_markup_and_the_page_fetches_nothing(tmp_path):
    plain = page_of(run_with_text(tmp_path / "plain", "words"))
    hostile = page_of(run_with_text(tmp_path / "<b>", ATTACK))
    assert (hostile.tags, hostile.attributes) == (plain.tags, plain.attributes)
    assert hostile.text.count(ATTACK) >= 6
    assert not re.search(r"<script|<link|src=|href=|url\(|@import", plain.html)


def test_characters_that_hide_or_reorder_text_are_spelled_out(tmp_path):
    text = page_of(make_run(tmp_path, suspects=[suspect(chosen="a\0\u202e\ud800é字")])).text
    assert r"a\x00\u202e\ud800é字" in text


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_browser_shows_hostile_text_and_runs_none_of_it(tmp_path):
    def loaded(html):
        (path := tmp_path / "page.html").write_text(html, encoding="utf-8")
        command = [
            *("chromium", "--headless", "--disable-gpu", "--disable-quic", "--no-first-run"),
            *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
            *(["--no-sandbox"] if os.geteuid() == 0 else []),
            *(f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom", path.as_uri()),
        ]
        done = subprocess.run(command, capture_output=True, check=True, timeout=120)
        return Page(done.stdout.decode())

    # Without the page's policy, so that the escaping has to hold by itself.
    html = page_of(run_with_text(tmp_path / "run", ATTACK)).html
    html = re.sub(r"<meta http-equiv.*?>", "", html)
    page = loaded(html)
    assert ("id", "ran") not in page.attributes
    assert page.text.count(ATTACK) >= 6
    assert ("id", "ran") in loaded(html + ATTACK).attributes


@given(st.lists(st.none() | st.floats(), min_size=1, max_size=70))
def test_any_values_are_drawn_inside_their_charts(tmp_path_factory, values):
    names = ("loss", "eval__loss", "rewards__chosen", "online__kl", "online__score")
    metrics = updates(len(values), **dict.fromkeys(names, lambda step: values[step - 1]))
    page = page_of(make_run(tmp_path_factory.mktemp("run"), ONLINE, metrics=metrics))
    paths = " ".join(value for name, value in page.attributes if name == "d")
    assert all(-5 <= float(place) <= 105 for place in re.findall(r"[^MVH, ]+", paths))


@given(st.lists(st.floats(-1e12, 1e12), min_size=1))
def test_an_axis_has_a_few_ticks_that_read_differently(values):
    labels = [label for _, label in Axis.over(values).rounded().ticks()]
    assert 2 <= len(set(labels)) == len(labels) <= 7


@given(st.integers(0, 3000), st.integers(2, 50))
def test_thinning_keeps_evenly_spaced_items_and_both_ends(count, most):
    kept, stride = thinned(range(count), most)
    assert kept == sorted({*range(0, count, stride), *range(count)[-1:]})
    assert min(count, most / 2) <= len(kept) <= most + 1
