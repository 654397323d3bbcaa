import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import get_scheduler

from prefray.config import TrainConfig
from prefray.driver.schedule import learning_rate


@given(st.sampled_from(["cosine", "linear", "constant"]), st.floats(0, 0.5), st.integers(2, 40))
def test_schedules_are_those_of_transformers(schedule, warmup, steps):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.5)
    name = schedule.replace("constant", "constant_with_warmup")
    oracle = get_scheduler(name, optimizer, math.ceil(warmup * steps), steps)
    config = TrainConfig(learning_rate=0.5, schedule=schedule, warmup=warmup)
    for done in range(steps):
        assert learning_rate(config, done, steps) == pytest.approx(oracle.get_last_lr()[0])
        optimizer.step()
        oracle.step()


def test_a_run_of_one_update_learns():
    assert learning_rate(TrainConfig(learning_rate=1e-6), 0, 1) == 1e-6
