"""The public roles, used as in a notebook."""

import math
import os
import signal
import time

import numpy as np
import pandas as pd
import pytest

import prefray
from prefray import PrefrayError
from tests.helpers import text_rows

pytestmark = pytest.mark.usefixtures("cluster")
ONLINE = "online.max_new_tokens=4", "train.learning_rate=0.1"


def test_a_trainer_refuses_misuse_and_outlives_ctrl_c(config, tmp_path):
    driver, interrupt = os.getpid(), tmp_path / "interrupt"

    def loss(c):
        if interrupt.exists():
            interrupt.unlink()
            os.kill(driver, signal.SIGINT)
            time.sleep(0.5)
        return -c.h

    rows, reference = text_rows(3), np.zeros((3, 2))
    with prefray.Trainer(config("train.learning_rate=1e-2"), loss=loss) as trainer:
        pairs = trainer.tokenise(pd.DataFrame(rows))
        before = trainer.score(pairs)
        np.testing.assert_array_equal(trainer.score(trainer.tokenise(rows)), before)
        assert trainer.score(trainer.tokenise([])).shape == (0, 2)
        for message, call in {
            "list of pairs": lambda: trainer.score(rows),
            "as `tokenise` gives": lambda: trainer.step(rows, reference),
            "at least one pair": lambda: trainer.step([], reference),
            "reference's scores": lambda: trainer.step(pairs),
            "learning rate": lambda: trainer.step(pairs, reference, math.nan),
        }.items():
            with pytest.raises(PrefrayError, match=message):
                call()
        interrupt.touch()
        handler = signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            trainer.step(pairs, reference)
        signal.signal(signal.SIGINT, handler)
        assert np.all(np.diff(trainer.score(pairs)) < np.diff(before))
    with pytest.raises(PrefrayError, match="this trainer is closed"):
        trainer.export(tmp_path / "late")


@pytest.mark.slow
def test_two_generators_follow_one_trainer(config):
    settings = config(*ONLINE)
    with (
        prefray.Trainer(settings) as trainer,
        prefray.Generator(settings) as first,
        prefray.Generator(settings) as second,
    ):
        first.follow(trainer)
        second.follow(trainer)
        trainer.step(trainer.tokenise(text_rows(4)), np.zeros((4, 2)))
        first.follow(trainer)
        assert first.generate(["red"])[0].texts != second.generate(["red"])[0].texts
        second.follow(trainer)
        assert first.generate(["red"])[0].texts == second.generate(["red"])[0].texts
        assert first.generate([]) == []
        with pytest.raises(PrefrayError, match="prompts should be a list"):
            first.generate("red")


@pytest.mark.slow
def test_roles_and_runs_leave_room_for_each_other(config):
    settings, rows, scores = config("cluster.wait=5"), text_rows(4), []

    def score_beside_the_run(_):
        with prefray.Reference(settings) as reference:
            scores.append(reference.score(reference.tokenise(rows)))
        return "not True"

    with prefray.Reference(settings) as reference:
        settings = config("cluster.wait=5", "train.batch_size=2")
        summary, path = prefray.train(settings, train_data=rows, callbacks=[score_beside_the_run])
        np.testing.assert_array_equal(scores[0], reference.score(reference.tokenise(rows)))
        reference.load(path)
        measures = prefray.evaluate(settings, model=path, eval_data=rows)
        chosen = reference.score(reference.tokenise(rows))[:, 0].mean()
    assert (summary["steps"], measures["logps/chosen"]) == (2, pytest.approx(chosen))
    with pytest.raises(PrefrayError, match="this reference is closed"):
        reference.score([])


@pytest.mark.parametrize(
    ("override", "arguments", "message"),
    [
        ("seed=0", {"callbacks": print}, "list of functions"),
        ("seed=0", {"loss": "ipo"}, "set loss.type"),
        ("loss.type=drdpo", {"loss": abs}, "not a sum over pairs"),
    ],
)
def test_wrong_arguments_are_refused_before_anything_starts(config, override, arguments, message):
    with pytest.raises(PrefrayError, match=message):
        prefray.train(config(override), train_data=text_rows(2), **arguments)
