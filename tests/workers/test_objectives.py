"""The trainer serves objectives of one reply, of two and of all, however groups are packed."""

import itertools

import numpy as np
import pytest
import torch

from prefray.backends.base import PolicySpec
from prefray.data.groups import Batch, Group, Reply
from prefray.data.pairs import Pair
from prefray.model.memory import MemoryPlan
from prefray.model.objective import Objective
from prefray.model.source import locate
from prefray.workers.trainer import TrainerWorker
from tests.helpers import VOCABULARY, gradient, make_model, own_logps, relative_error


class Likelihood(Objective):
    def terms(self, scores, targets):
        return -targets.weights * (scores / targets.lengths)[:, 0]


class Pairwise(Objective):
    def terms(self, scores, targets):
        return -targets.weights * (0.1 * (scores[:, 0] - scores[:, 1])).sigmoid().log()


class BestOfAll(Objective):
    def terms(self, scores, targets):
        logits = (0.1 * scores).masked_fill(targets.lengths == 0, -torch.inf)
        return -targets.weights * logits.log_softmax(1)[:, 0]


def random_group(row, count):
    rng = np.random.default_rng(row)
    prompt, *replies = (rng.integers(4, VOCABULARY, 3 + n % 5, np.int32) for n in range(count + 1))
    return Group(row, prompt, [Reply(ids, np.ones(len(ids), bool)) for ids in replies])


GROUPS = [random_group(0, 7), random_group(1, 2)]
PLACES = {
    Likelihood: [[number] for number in range(9)],
    Pairwise: [*itertools.combinations(range(7), 2), (8, 7)],
    BestOfAll: [range(7), [8, 7, -1, -1, -1, -1, -1]],
}


def trainer_with(config, model, objective, budget):
    policy = PolicySpec.of(config("train.max_grad_norm=null"), locate(str(model)), "fp32", 64)
    trainer = TrainerWorker(policy, objective)
    trainer.apply_plan(MemoryPlan(budget, recompute=False))
    return trainer


def step(trainer, groups, places):
    places = np.array(places)
    batch = Batch(groups, places, np.ones(len(places)), np.arange(1.0, len(places) + 1))
    return trainer.step(batch, np.zeros(places.shape, np.float32), 1e-3)


@pytest.mark.parametrize("budget", [1000, 20, 1])
@pytest.mark.parametrize("kind", PLACES)
def test_the_gradient_is_that_of_the_whole_batch(config, model, kind, budget):
    oracle, replies = make_model(), [(g, reply) for g in GROUPS for reply in g.replies]
    logps = own_logps(oracle, [Pair(0, g.prompt, reply, reply) for g, reply in replies])[:, 0]
    formulas = {
        Likelihood: lambda n: -logps[n] / len(replies[n][1].ids),
        Pairwise: lambda a, b: torch.log1p(torch.exp(0.1 * (logps[b] - logps[a]))),
        BestOfAll: lambda *own: -(0.1 * logps[[n for n in own if n >= 0]]).softmax(0)[0].log(),
    }
    losses = torch.stack([formulas[kind](*numbers) for numbers in PLACES[kind]])
    weights = torch.arange(1.0, len(losses) + 1)
    (expected := weights @ losses / weights.sum()).backward()

    trainer = trainer_with(config, model, kind(), budget)
    assert step(trainer, GROUPS, PLACES[kind]).metrics["loss"] == pytest.approx(
        expected.item(), 1e-5
    )
    state = trainer.backend.state()
    taken = [state[f"{name}.exp_avg"].flatten() / 0.1 for name, _ in oracle.named_parameters()]
    assert relative_error(torch.cat(taken), gradient(oracle)) < 1e-4


@pytest.mark.parametrize(("count", "passes"), [(2, 1), (8, 2), (64, 2)])
def test_a_group_that_spans_packs_scores_each_reply_twice_at_most(config, model, count, passes):
    trainer, scored = trainer_with(config, model, Pairwise(), budget=1), []
    trainer.model.lm_head.register_forward_hook(lambda _, x, __: scored.append(x[0].shape[1]))
    group = random_group(0, count)
    step(trainer, [group], list(itertools.combinations(range(count), 2)))
    assert sum(scored) == passes * sum(len(reply.ids) for reply in group.replies)
