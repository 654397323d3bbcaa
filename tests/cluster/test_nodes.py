"""Runs on a real cluster of three worker nodes: jobs and placement."""

import json
import re
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import ray

import prefray
from prefray.cluster.placement import Placement, role_needs
from tests.cluster.helpers import SMALL_STORE, autoscaling, head_node, reservations
from tests.helpers import read_metrics, text_rows, write_jsonl

pytestmark = pytest.mark.slow


def add_node(cluster, name):
    return cluster.add_node(num_cpus=1, labels={"name": name}, **SMALL_STORE)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture(scope="module")
def nodes():
    ports = {"dashboard_port": free_port(), "dashboard_agent_listen_port": free_port()}
    with head_node(include_dashboard=True, **ports) as cluster:
        cluster.dashboard = f"http://127.0.0.1:{ports['dashboard_port']}"
        for name in "abc":
            add_node(cluster, name)
        yield cluster


@pytest.fixture
def job(nodes, model, tmp_path):
    """Runs `ray job ...`. A submission uploads a folder with a config in it."""
    pairs = write_jsonl(tmp_path / "pairs.jsonl", text_rows(96))
    (tmp_path / "work").mkdir()
    (tmp_path / "work/run.yaml").write_text(
        f"model: {{name: {model}, precision: fp32}}\ndata: {{train: {pairs}}}\n"
        "train: {batch_size: 4}\ntrainer: {tokens_per_pack: 30}\n"
    )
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


def test_one_job_runs_all_stages(job, tmp_path):
    output = tmp_path / "output"
    stages = ("stages.first.loss.type=sft", "stages.second.model.head=reward")
    done = job(
        "submit", *submission(f"output={output}", "cache_dir=null", "train.max_steps=2", *stages)
    )
    assert done.returncode == 0, done.stdout
    assert [len(read_metrics(output / stage)) for stage in ("first", "second")] == [2, 2]
    assert str(output / "first/model") in (output / "second/config.yaml").read_text()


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
    with autoscaling({"CPU": 1}, most=4):
        with pytest.raises(prefray.PrefrayError, match="Available: 4 CPUs"):
            Placement(role_needs(config("trainer.workers=5", "trainer.cpus=1")), config().cluster)
        placement = Placement(role_needs(config("trainer.labels.name=late")), config().cluster)
    with ThreadPoolExecutor() as pool:
        hiring, shown = pool.submit(placement.start, "trainer"), ""
        while "Waiting up to 900 s for room for 1 trainer" not in shown and not hiring.done():
            shown += capfd.readouterr().err
            time.sleep(0.1)
        late = add_node(nodes, "late")
    with hiring.result() as workers:
        assert workers.locations[0].node == late.node_id
    nodes.remove_node(late)
