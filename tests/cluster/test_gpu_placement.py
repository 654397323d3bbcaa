"""What `place` accepts, Ray schedules. The GPUs are simulated: Ray takes their count on trust."""

import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest.mock import Mock

import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

import prefray
from prefray.cluster import worker_group
from prefray.cluster.actor import gather
from prefray.cluster.place import in_order
from prefray.cluster.placement import Placement, role_needs
from tests.cluster.helpers import SMALL_STORE, autoscaling, head_node, reservations
from tests.helpers import text_rows

pytestmark = pytest.mark.slow
NODES = {"a": (8, 8), "b": (8, 8), "c": (8, 8), "d": (8, 8), "e": (4, 3), "f": (3, 2), "g": (2, 1)}
"""CPUs and GPUs by name. A label for each set of names lets one Ray stand for many clusters."""
POOLS = ["a", "ab", "abcd", "aeg", "ef", "efg", "f", "fg", "g"]
ONLINE = "online.judge.path=rewards.py:score"
SPANS = f"{ONLINE} online.engine=vllm online.tensor_parallel="


def add_node(cluster, cpus, gpus, pools):
    labels = dict.fromkeys(pools, "yes")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("CUDA_VISIBLE_DEVICES")  # Ray would count only those that it lists.
        return cluster.add_node(num_cpus=cpus, num_gpus=gpus, labels=labels, **SMALL_STORE)


@pytest.fixture(scope="module")
def nodes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_prestart_worker_first_driver", "0")
        with head_node() as cluster:
            cluster.named = {
                name: add_node(cluster, *size, [pool for pool in POOLS if name in pool]).node_id
                for name, size in NODES.items()
            }
            yield cluster


@pytest.fixture
def placement(nodes, config):
    """Places the roles of some overrides on a pool of nodes."""

    def make(pool, overrides):
        roles = ["trainer", "reference", *["online", "online.judge"] * (ONLINE in overrides)]
        labels = [
            f"{role}.labels.{pool}=yes" for role in roles if f"{role}.labels" not in overrides
        ]
        settings = config(*labels, *overrides.split())
        return Placement(role_needs(settings), settings.cluster)

    yield make
    assert reservations() == []


def locator():
    """The function is made here, so that Ray sends its code and workers import no torch."""
    return lambda *_: (ray.get_runtime_context().get_node_id(), ray.get_gpu_ids())


@pytest.fixture
def start(placement, monkeypatch):
    """Reserves a role's bundles and starts no actors, since a process for each takes seconds."""
    monkeypatch.setattr(worker_group, "Actor", Mock())
    with ExitStack() as stack:
        yield lambda placement, role: stack.enter_context(placement.start(role))


def start_all(start, placement):
    roles = [request.needs.role for request in in_order(list(placement.requests.values()))]
    return {role: start(placement, role) for role in roles}


def places(workers):
    """The node and the GPUs that Ray gives a task in each bundle. The tasks share processes."""
    task = ray.remote(num_cpus=0, num_gpus=workers.request.ray_gpus, max_calls=0)(locator())
    group = workers.reservation.group
    bundles = [PlacementGroupSchedulingStrategy(group, n) for n in range(group.bundle_count)]
    return [ray.get(task.options(scheduling_strategy=b).remote(), timeout=120) for b in bundles]


def gpus_of(workers):
    return [(node, gpu) for node, gpus in places(workers) for gpu in gpus]


def nodes_of(workers):
    return {node for node, _ in places(workers)}


def test_actors_land_on_the_gpus_of_their_bundles(nodes, placement, monkeypatch):
    monkeypatch.setattr(worker_group, "location", locator())
    with placement("fg", "trainer.workers=3").start("trainer") as workers:
        f, g = nodes.named["f"], nodes.named["g"]
        assert sorted(gather(workers.locating)) == sorted([(f, [0]), (f, [1]), (g, [0])])


@pytest.mark.parametrize(("pool", "ranks"), [("ab", 16), ("abcd", 32), ("aeg", 12)])
def test_every_gpu_gets_one_rank(placement, start, pool, ranks):
    roles = start_all(start, placement(pool, f"trainer.workers={ranks}"))
    trained_on = gpus_of(roles["trainer"])
    assert len(trained_on) == len(set(trained_on)) == ranks
    assert len(list(itertools.groupby(node for node, _ in trained_on))) == len(pool)
    assert gpus_of(roles["reference"])[0] in trained_on


@pytest.mark.parametrize("roles", [("trainer", "reference"), ("reference", "trainer")])
def test_roles_that_are_placed_one_at_a_time_share_gpus_in_any_order(placement, start, roles):
    overrides = "trainer.workers=2 reference.workers=2"
    first, second = map(gpus_of, [start(placement("f", overrides), role) for role in roles])
    assert len(set(first)) == 2
    assert sorted(first) == sorted(second)


def test_a_tensor_parallel_generator_has_whole_gpus_of_one_node(nodes, placement, start):
    roles = start_all(start, placement("efg", f"{SPANS}3 trainer.workers=3"))
    assert sorted(gpus_of(roles["generator"])) == [(nodes.named["e"], gpu) for gpu in range(3)]
    assert len(set(gpus_of(roles["trainer"]))) == 3
    assert nodes_of(roles["trainer"]) == {nodes.named["f"], nodes.named["g"]}


def test_a_generator_goes_to_the_node_that_its_labels_name(nodes, placement, start):
    roles = start_all(start, placement("f", f"{ONLINE} online.labels.g=yes trainer.workers=2"))
    assert gpus_of(roles["generator"]) == [(nodes.named["g"], 0)]
    assert sorted(gpus_of(roles["trainer"])) == [(nodes.named["f"], gpu) for gpu in range(2)]


def test_a_node_that_another_job_holds_is_passed_over(nodes, placement, start):
    first = min(nodes.named["a"], nodes.named["b"])  # Of two alike, this one is preferred.
    selectors = [{"ray.io/node-id": first}] * 8
    other = ray.util.placement_group([{"GPU": 0.51}] * 8, bundle_label_selector=selectors)
    assert other.wait(60)
    workers = start(placement("ab", "trainer.workers=2"), "trainer")
    ray.util.remove_placement_group(other)
    assert nodes_of(workers) == {nodes.named["a"], nodes.named["b"]} - {first}


def random_overrides(draw, gpus):
    options = [
        f"trainer.workers={draw.choice([gpus, draw.randint(1, gpus)])}",
        f"reference.workers={draw.randint(1, min(gpus + 1, 6))}",
        draw.choice(["", "", "reference.gpus=0", "reference.gpus=1", "reference.gpus=2"]),
        draw.choice(["", "", "trainer.cpus=1", "reference.cpus=2"]),
        draw.choice(["", ONLINE, f"{ONLINE} online.judge.gpus=1", f"{SPANS}2", f"{SPANS}3"]),
    ]
    if options[-1]:
        options.append(f"online.workers={draw.randint(1, 3)}")
    return " ".join(options)


def test_random_jobs_that_are_accepted_are_scheduled_in_any_order(nodes, placement, start):
    draw, accepted = random.Random(0), 0
    while accepted < 40:
        pool = draw.choice(POOLS)
        overrides = random_overrides(draw, sum(NODES[name][1] for name in pool))
        try:
            planned = placement(pool, overrides)
        except prefray.PrefrayError as error:
            assert "there is no room" in str(error)
            continue
        accepted += 1
        roles = draw.sample(list(planned.requests), len(planned.requests))
        roles = {role: start(planned, role) for role in roles}
        tables = {r: ray.util.placement_group_table(t.reservation.group) for r, t in roles.items()}
        for role, workers in roles.items():
            assert tables[role]["state"] == "CREATED", (pool, overrides)
            assert len(tables[role]["bundles"]) == workers.request.needs.settings.workers
            workers.release()
        # Ray gives each share a single GPU, so ranks with over half of one cannot meet.
        assert all(bundle["GPU"] > 0.5 for bundle in tables["trainer"]["bundles"].values())
        ranks = Counter(tables["trainer"]["bundles_to_node_id"].values())
        assert all(ranks[nodes.named[name]] <= NODES[name][1] for name in pool)


def test_a_lost_node_is_replaced_with_and_without_the_trainer(nodes, placement, start):
    lasting = add_node(nodes, 2, 2, ["spot"])
    doomed = add_node(nodes, 2, 1, ["spot"])
    trainer, reference = start_all(start, placement("spot", "trainer.workers=2")).values()
    assert nodes_of(reference) == {doomed.node_id}
    nodes.remove_node(doomed)
    reference.release()

    # The trainer would now go to the larger node, but it stays, so the reference goes there.
    doomed = add_node(nodes, 3, 2, ["spot"])
    again = placement("spot", "trainer.workers=2 reference.gpus=2")
    assert again.can_keep(trainer)
    reference = start(again, "reference")
    assert (nodes_of(trainer), nodes_of(reference)) == ({lasting.node_id}, {doomed.node_id})
    nodes.remove_node(doomed)
    reference.release()

    # Only the trainer's node has the two GPUs that the reference needs.
    small = {add_node(nodes, 2, 1, ["spot"]).node_id for _ in range(2)}
    again = placement("spot", "trainer.workers=2 reference.gpus=2")
    assert not again.can_keep(trainer)
    trainer.release()
    roles = start_all(start, again)
    assert (nodes_of(roles["trainer"]), nodes_of(roles["reference"])) == (small, {lasting.node_id})


def test_the_autoscaler_is_asked_for_a_whole_gpu_for_each_rank(nodes, placement, start):
    with autoscaling({"CPU": 2, "GPU": 2}, most=2):
        planned = placement("late", "trainer.workers=4 cluster.wait=120")
    with ThreadPoolExecutor() as pool:
        starting = pool.submit(start, planned, "trainer")
        while not (asked := reservations()) and not starting.done():
            time.sleep(0.1)
        late = [add_node(nodes, 2, 2, ["late"]).node_id for _ in range(2)]
    assert [bundle["GPU"] for bundle in asked[0]["bundles"].values()] == [1] * 4
    assert sorted(gpus_of(starting.result())) == sorted(itertools.product(late, range(2)))


def test_a_gpu_that_torch_cannot_use_stops_the_run(nodes, config):
    settings = config("trainer.labels.g=yes", "loss.type=simpo")
    with pytest.raises(prefray.PrefrayError, match=r"CUDA does not work.*trainer\.gpus=0"):
        prefray.train(settings, train_data=text_rows(4))
    assert reservations() == []
