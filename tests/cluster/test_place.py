from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefray.cluster.nodes import Node
from prefray.cluster.place import place
from prefray.cluster.placement import role_needs
from prefray.cluster.request import ACCELERATOR


def shares(settings, *nodes):
    requests, shortfall = place(role_needs(settings), nodes)
    return shortfall or {request.needs.role: request.gpus for request in requests}


@pytest.mark.parametrize(
    ("gpus", "overrides", "trainer", "reference"),
    [
        (0, "", 0, 0),
        (1, "", 0.51, 0.49),
        (2, "", 1, 1),
        (2, "reference.workers=2", 1, 0.5),
        (8, "trainer.workers=7", 1, 1),
        (8, "trainer.workers=8", 0.51, 0.49),
        (8, "trainer.workers=6 reference.gpus=2", 1, 2),
        (1, "reference.gpus=0", 1, 0),
    ],
)
def test_roles_share_gpus_only_when_there_are_too_few(config, gpus, overrides, trainer, reference):
    found = shares(config(*overrides.split()), Node(8, gpus))
    assert found == {"trainer": trainer, "reference": reference}


def test_a_role_that_has_had_gpus_does_not_move_to_the_cpu(config):
    insisting = [replace(want, requires_gpu=True) for want in role_needs(config())]
    assert "Available: 8 CPUs and 0 GPUs" in place(insisting, [Node(8)])[1]


def test_a_role_on_nodes_without_gpus_takes_none(config):
    settings = config("reference.labels.pool=cheap", "trainer.accelerator=H100")
    nodes = Node(8, 1, {ACCELERATOR: "H100"}), Node(8, 0, {"pool": "cheap"})
    assert shares(settings, *nodes) == {"trainer": 1, "reference": 0}


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("trainer.workers=5", ["5 trainers of", "Available: 16 CPUs and 4 GPUs"]),
        ("trainer.cpus=9", ["1 trainer of 9 CPU", "9 CPUs", "Available: 16 CPUs"]),
        ("reference.gpus=3", ["1 reference of 3 GPU"]),
        ("trainer.accelerator=H100", ["accelerator-type=H100", "on 0 suitable nodes"]),
    ],
)
def test_what_cannot_be_met_names_needed_and_available(config, overrides, words):
    message = shares(config(overrides), Node(8, 2), Node(8, 2))
    assert [word for word in ("Needed", *words) if word not in message] == []


@given(
    nodes=st.lists(st.builds(Node, st.integers(1, 64), st.integers(0, 8)), min_size=1, max_size=4),
    trainers=st.integers(1, 16),
    references=st.integers(1, 8),
)
def test_defaults_fit_whenever_each_rank_can_have_a_gpu(config, nodes, trainers, references):
    settings = config(f"trainer.workers={trainers}", f"reference.workers={references}")
    requests, shortfall = place(role_needs(settings), nodes)
    gpus = sum(node.gpus for node in nodes)
    assert (shortfall is None) == (gpus == 0 or trainers <= gpus)
    if gpus and not shortfall:
        assert requests[0].gpus > 0.5
        assert trainers * requests[0].gpus + references * requests[1].gpus <= gpus
