"""One epoch on labels that are flipped on purpose, with a pretrained model, under each loss.

    python -m benchmarks.noise_pretrained DATA WORK [TASK ...]

DATA holds rt-polarity.pos and rt-polarity.neg. SmolLM2-135M-Instruct reads each task once, and its
states are kept in WORK, as is each run's result. The policy is a small adapter between the frozen
layers and the frozen head, which is cut to the task's commonest tokens, so that a run takes
seconds. The noise model, the losses and the schedule are prefray's own.
"""

import argparse
import json
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import torch
from torch import nn

import prefray
from benchmarks.noise import auroc
from benchmarks.noise_pretrained_tasks import TASKS
from benchmarks.noise_tables import table, with_interval
from prefray.data.groups import Group, Reply
from prefray.driver.schedule import learning_rate
from prefray.model.head import TargetLogps
from prefray.model.objective import PairObjective, Targets
from prefray.model.source import locate
from prefray.noise.model import NoiseModel
from prefray.noise.suspects import suspects
from prefray.spec.run import prepare_run

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEEDS, TUNING_SEED = (10, 11, 12), 0
HELD_OUT, MOST_TOKENS, RANK, BLIND_WIDTH = 720, 44, 32, 4
HEAD_TOKENS = 2048
RATES = (3e-3, 1e-2, 3e-2, 1e-1)
OTHERS = ("rdpo", "drdpo")


class Policy(nn.Module):
    """Adds a function of the final hidden state to that state."""

    def __init__(self, head):
        super().__init__()
        self.head, self.down = head, nn.Linear(head.shape[1], RANK)
        self.up = nn.Parameter(torch.zeros(head.shape[1], RANK))

    def forward(self, hidden, logits, targets):
        inner = nn.functional.gelu(self.down(nn.functional.rms_norm(hidden, hidden.shape[1:])))
        return TargetLogps.apply(logits.addmm(inner, (self.head @ self.up).T / RANK), targets)


class Bench:
    def __init__(self, name, data, work):
        self.name, self.items, self.work = name, TASKS[name](data), work
        self.source = locate(MODEL)
        tokenizer = self.source.tokenizer()

        def reply(text):
            ids = np.int32([*tokenizer.encode(text)[:MOST_TOKENS], tokenizer.eos_token_id])
            return Reply(ids, np.ones(len(ids), bool))

        self.groups = [
            Group(row, np.int32(tokenizer.encode(prompt)), [reply(better), reply(worse)])
            for row, (prompt, better, worse, _) in enumerate(self.items)
        ]
        ids = [reply.ids for group in self.groups for reply in group.replies]
        every = torch.tensor(np.concatenate(ids))
        self.tokens = every.bincount().argsort(descending=True, stable=True)[:HEAD_TOKENS]
        self.tokens = self.tokens[torch.isin(self.tokens, every)].sort().values
        self.targets, is_scored = (
            torch.bucketize(every, self.tokens),
            torch.isin(every, self.tokens),
        )
        places = torch.arange(len(every)).split(list(map(len, ids)))
        self.places = [own[is_scored[own]] for own in places]

    @cached_property
    def read(self):
        """The head, each scored token's final hidden state, and each reply's pooled state."""
        if not (path := self.work / f"{self.name}.pt").exists():
            from prefray.workers.reference import ReferenceWorker

            reference, finals, states = ReferenceWorker(self.source, "fp32", 128), [], []
            head = reference.scorer.model.lm_head
            head.register_forward_pre_hook(lambda _, inputs: finals.append(inputs[0][0]))
            for at in range(0, len(self.groups), 16):
                states.append(torch.tensor(reference.read(self.groups[at : at + 16])[:, 1:]).half())
            torch.save(
                (head.weight[self.tokens].detach(), torch.cat(finals), torch.cat(states)), path
            )
        return torch.load(path)

    def scorer(self, replies):
        """A function from a policy to these replies' scores, and the reference's scores."""
        head, finals, _ = self.read
        places = [self.places[reply] for reply in replies.ravel()]
        owners = torch.repeat_interleave(torch.tensor(list(map(len, places))))
        hidden, targets = finals[torch.cat(places)], self.targets[torch.cat(places)]
        logits = hidden @ head.T

        def summed(logps):
            return torch.zeros(len(places)).index_add(0, owners, logps).view(-1, 2)

        reference = summed(TargetLogps.apply(logits, targets))
        return lambda policy: summed(policy(hidden, logits, targets)), reference

    def runs(self, seed, noise, cells):
        """A result for each cell, which is a loss and a learning rate."""
        paths = [self.work / f"{self.name}-{seed}-{noise}-{loss}-{lr}.json" for loss, lr in cells]
        if missing := {path: c for path, c in zip(paths, cells, strict=True) if not path.exists()}:
            for path, result in zip(
                missing, self.train(seed, noise, missing.values()), strict=True
            ):
                path.write_text(json.dumps(result))
        return [json.loads(path.read_text()) for path in paths]

    def train(self, seed, noise, cells):
        """All cells see the same batches, so they share the frozen head's logits."""
        rng = np.random.default_rng(seed)
        held_out, rows = np.split(rng.permutation(len(self.items)), [HELD_OUT])
        # People err most where the replies are close. These chances average about 0.25.
        close = [0.4 / self.items[row].gap ** 1.5 for row in rows]
        flipped = rng.random(len(rows)) < (close if noise == "close" else noise)
        replies = 2 * rows[:, None] + np.stack([flipped, ~flipped], axis=1)
        texts = [text for item in self.items for text in (item.better, item.worse)]
        data = [
            {"prompt": self.items[row].prompt, "chosen": texts[a], "rejected": texts[b]}
            for row, (a, b) in zip(rows, replies, strict=True)
        ]
        settings = {"output": "unused", "cache_dir": None, "model": {"name": MODEL}, "seed": seed}
        spec = prepare_run(prefray.load_config(settings, ["data.eval_share=null"]), data)
        used = spec.train.column("row")
        flipped, replies, states = flipped[used], replies[used], self.read[2].float().numpy()
        features = states[replies[:, 0]] - states[replies[:, 1]]
        runs = [Run(spec, self.read[0], features, noise, *cell) for cell in cells]
        for step, indices in enumerate(spec.order):
            batch, scoring = spec.train.batch(indices), self.scorer(replies[indices])
            for run in runs:
                run.update(step, indices, batch, *scoring)
        with torch.no_grad():
            parts = map(self.scorer, np.array_split(2 * held_out[:, None] + [0, 1], 24))
            ratios = [[score(run.policy) - reference for run in runs] for score, reference in parts]
        return [
            run.result(flipped) | {"accuracy": self.accuracy(torch.cat(own))}
            for run, own in zip(runs, zip(*ratios, strict=True), strict=True)
        ]

    def accuracy(self, ratios):
        """Any positive snippet can be set against any negative one."""
        better = ratios[:, :1] if self.name == "sentiment" else ratios[:, 0]
        return 100 * (better > ratios[:, 1]).float().mean().item()


class Run:
    """`blind` is `auto` with a probe that sees only a few dimensions."""

    def __init__(self, spec, head, features, noise, loss, rate):
        overrides = [f"loss.type={loss.replace('blind', 'auto')}", f"train.learning_rate={rate}"]
        told = [f"loss.epsilon={noise}"] * (loss == "rdpo" and noise != "close")
        self.spec, self.config = spec, prefray.load_config(spec.config, overrides + told)
        self.objective = PairObjective(self.config.loss)
        self.noise = NoiseModel(self.config.loss, self.config.noise, 32, spec.train)
        seen = features[:, :BLIND_WIDTH] if loss == "blind" else features
        self.noise.opinion.form(seen.__getitem__, np.ones(len(seen), bool))
        torch.manual_seed(self.config.seed)
        self.policy = Policy(head)
        self.adamw = torch.optim.AdamW(self.policy.parameters(), weight_decay=0)

    def update(self, step, indices, batch, score, reference):
        scores, reference = score(self.policy), reference.numpy()
        targets = Targets.of(batch, reference, self.noise.guide(indices, batch))
        terms = self.objective.terms(scores, targets)
        (terms.sum() / self.objective.reduce(terms.detach(), targets)[1]).backward()
        nn.utils.clip_grad_norm_(self.policy.parameters(), self.config.train.max_grad_norm)
        self.adamw.param_groups[0]["lr"] = learning_rate(self.config.train, step, self.spec.steps)
        self.adamw.step()
        self.adamw.zero_grad()
        margins = self.objective.margins(batch, scores.detach().numpy(), reference)
        self.noise.observe(indices, batch, margins)

    def result(self, flipped):
        noise = self.noise
        ranked = suspects(self.spec.train, noise.log_odds(np.arange(len(flipped))), noise.findings)
        found = flipped[[suspect.index for suspect in ranked]]
        accused = found[[suspect.score > 0.9 for suspect in ranked]]
        return {
            **{k: v for k, v in noise.summary().items() if not isinstance(v, dict | list)},
            "flipped": flipped.mean(),
            "auroc": auroc(found),
            "accused": len(accused),
            "rightly": int(accused.sum()),
        }


def measure(bench):
    """By noise and loss, a result for each seed, at the rate that was best on the tuning seed."""

    @cache
    def rate(noise, loss):
        tried = bench.runs(TUNING_SEED, noise, [(loss, rate) for rate in RATES])
        return RATES[np.argmax([run["accuracy"] for run in tried])]

    grid = {0.0: ("dpo", "auto", "blind"), 0.2: ("dpo", "auto", *OTHERS)}
    grid[0.3] = (*grid[0.2], "blind")
    if len({item.gap for item in bench.items}) > 1:
        grid["close"] = ("dpo", "auto")
    results = {}
    for noise, losses in grid.items():
        # A blind probe leaves DPO as it is, or should, so it has DPO's rate.
        tuned_at = 0.3 if noise == 0.2 else noise
        cells = [(loss, rate(tuned_at, loss.replace("blind", "dpo"))) for loss in losses]
        by_seed = [bench.runs(seed, noise, cells) for seed in SEEDS]
        results |= {(noise, loss): [s[n] for s in by_seed] for n, loss in enumerate(losses)}
    return results


def print_tables(tasks):
    def values(results, noise, loss, name="accuracy"):
        return np.array([run[name] for run in results[noise, loss]])

    def lost(results, noise, loss):
        if (noise, loss) not in results:
            return ""
        return with_interval(values(results, 0.0, "dpo") - values(results, noise, loss))

    losses = ("dpo", *OTHERS, "auto", "blind")
    table(
        f"Task, Clean DPO, Flipped, {', '.join(losses)}",
        (
            [
                task,
                f"{values(r, 0.0, 'dpo').mean():.1f}",
                noise,
                *(lost(r, noise, x) for x in losses),
            ]
            for task, r in tasks.items()
            for noise in dict.fromkeys(noise for noise, _ in r)
        ),
    )
    table(
        "Task, Probe, Flipped, Estimate, AUROC, Scored over 0.9, Of those flipped, Policy's used",
        (
            [
                *(task, loss),
                *(f"{values(r, noise, loss, name).mean():.3f}" for name in ("flipped", "epsilon")),
                f"{values(r, noise, loss, 'auroc').mean():.3f}" if noise else "",
                *(values(r, noise, loss, name).sum() for name in ("accused", "rightly")),
                np.sum(values(r, noise, loss, "evidence") == "policy"),
            ]
            for task, r in tasks.items()
            for noise, loss in r
            if loss in ("auto", "blind")
        ),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    asked = parser.parse_args()
    asked.work.mkdir(parents=True, exist_ok=True)
    print_tables({name: measure(Bench(name, asked.data, asked.work)) for name in asked.tasks})


if __name__ == "__main__":
    main()
