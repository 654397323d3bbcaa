"""Runs on a real cluster of three worker nodes: faults, jobs, placement."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray
from ray.core.generated.autoscaler_pb2 import ClusterConfig

import prefray
from benchmarks.drill import STEPS, Drill, Fault, add_node, is_whole, three_nodes, was_felt
from prefray.driver.staff import Staff
from tests.helpers import read_metrics, text_rows

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def nodes():
    with three_nodes(jobs=True) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def drill(nodes, tmp_path_factory):
    return Drill(nodes, tmp_path_factory.mktemp("drill"))


@pytest.fixture(scope="module")
def calm(drill):
    return drill.run("torch")


def reservations():
    groups = ray.util.placement_group_table().values()
    return [group for group in groups if group["state"] != "REMOVED"]


@pytest.fixture
def job(nodes, drill, tmp_path):
    """Runs `ray job ...`. A submission uploads a folder with a config in it."""
    (tmp_path / "work").mkdir()
    (tmp_path / "work/run.yaml").write_text((drill.folder / "run.yaml").read_text())
    ray_command = Path(sys.executable).with_name("ray")

    def run(verb, *arguments):
        command = [ray_command, "job", verb, "--address", nodes.dashboard, *arguments]
        return subprocess.run(command, cwd=tmp_path / "work", capture_output=True, text=True)

    return run


def submission(*overrides):
    return (
        "--working-dir",
        ".",
        "--",
        sys.executable,
        "-m",
        "prefray",
        "train",
        "run.yaml",
        *overrides,
    )


def test_a_job_runs_each_role_on_its_own_node_and_resumes_after_a_stop(job, tmp_path):
    output = tmp_path / "output"
    settings = (
        *(f"output={output}", "cache_dir=null", "trainer.workers=1", "train.max_steps=600"),
        *("trainer.labels.name=a", "reference.labels.name=c", "checkpoint.every=null"),
    )
    grace = json.dumps({"env_vars": {"RAY_JOB_STOP_WAIT_TIME_S": "120"}})
    first = ("--no-wait", "--submission-id", "first", "--runtime-env-json", grace)
    assert job("submit", *first, *submission(*settings)).returncode == 0
    deadline = time.monotonic() + 300
    while not (output / "metrics.jsonl").exists():
        assert time.monotonic() < deadline, job("logs", "first").stdout
        time.sleep(0.1)
    job("stop", "first")
    logs = job("logs", "first").stdout
    saved = int(re.search(r"Update (\d+) is saved", logs)[1])
    named = {node["Labels"].get("name"): node["NodeID"][:8] for node in ray.nodes()}
    assert f"trainer: 1 on node {named['a']}" in logs
    assert f"reference: 1 on node {named['c']}" in logs

    again = job("submit", *submission(*settings))
    assert again.returncode == 0, again.stdout
    assert f"Resuming after update {saved}" in again.stdout
    assert "Update 600/600" in again.stdout
    assert not re.search("Traceback|\r", logs + again.stdout)
    assert [line["step"] for line in read_metrics(output)] == list(range(1, 601))


def test_a_job_whose_output_would_be_lost_fails(job):
    failed = job("submit", *submission("output=runs/mine"))
    assert failed.returncode != 0
    assert "would be lost with it; give an absolute path" in failed.stdout


def test_too_much_is_refused_and_leaves_no_reservation(nodes, config):
    with pytest.raises(prefray.PrefrayError, match=r"Needed.* 4 CPUs.*Available: 3 CPUs"):
        prefray.train(config("trainer.workers=4", "trainer.cpus=1"), train_data=text_rows(4))
    busy = ray.util.placement_group([{"CPU": 1}] * 2)
    assert busy.wait(60)
    settings = config("trainer.cpus=1", "reference.cpus=1", "cluster.wait=3")
    with pytest.raises(prefray.PrefrayError, match=r"Needed: 1 reference of 1 CPU. Available: 0"):
        prefray.train(settings, train_data=text_rows(4))
    ray.util.remove_placement_group(busy)
    assert reservations() == []
    assert ray.is_initialized()


def test_an_autoscaling_cluster_is_waited_for_within_what_it_can_have(nodes, config, capfd):
    def report(*groups):
        described = ClusterConfig(node_group_configs=groups).SerializeToString()
        ray._private.worker.global_worker.gcs_client.report_cluster_config(described)

    report({"name": "workers", "resources": {"CPU": 1}, "max_count": 4})
    try:
        with pytest.raises(prefray.PrefrayError, match="Available: 4 CPUs"):
            Staff(config("trainer.workers=5", "trainer.cpus=1"))
        staff = Staff(config("trainer.labels.name=late"))
    finally:
        report()
    with ThreadPoolExecutor() as pool:
        hiring, shown = pool.submit(staff.hire, "trainer"), ""
        while "Waiting up to 900 s for room for 1 trainer" not in shown and not hiring.done():
            shown += capfd.readouterr().err
            time.sleep(0.1)
        late = add_node(nodes, "late")
    with hiring.result() as team:
        assert team.sites[0].node == late.node_id
    nodes.remove_node(late)


@pytest.mark.parametrize(
    "fault",
    [
        Fault("trainer-0", "save", 8),
        Fault("trainer-1", "step", 10),
        Fault("reference-0", "step", 6),
        Fault("driver", "save", 12),
        Fault("driver", "step", 6, signal=signal.SIGTERM),
        Fault("node", "step", 10),
    ],
    ids=lambda fault: f"{fault.target}-{fault.moment}",
)
def test_a_fault_changes_nothing(drill, calm, fault):
    outcome = drill.run("torch", fault)
    drill.replace_lost_nodes()
    assert was_felt(outcome), outcome.log
    assert is_whole(outcome, calm)
    assert "Traceback" not in outcome.log
    # Only the loss of the trainer or the driver goes back to a checkpoint.
    assert ("Resuming" in outcome.log) == (fault.target != "reference-0")
    assert ("is saved" in outcome.log) == (fault.signal == signal.SIGTERM)
    assert f"Update {STEPS}/{STEPS}" in outcome.log


def test_a_hung_rank_counts_as_dead(drill, calm):
    fault = Fault("trainer-1", "step", 6, signal=signal.SIGSTOP)
    outcome = drill.run("torch", fault, ["cluster.timeout=20"])
    assert "the trainer gave no answer in 20 s" in outcome.log
    assert is_whole(outcome, calm)
    assert os.environ["RAY_AUTH_TOKEN"] not in outcome.log
