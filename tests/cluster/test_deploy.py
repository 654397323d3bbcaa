"""The files in deploy/. Slurm's and Ray's commands are scripts here, which record their calls."""

import os
import subprocess
from pathlib import Path

import yaml

DEPLOY = Path(__file__).parents[2] / "deploy"
COMMANDS = {
    "scontrol": "printf '%s\\n' $SLURM_JOB_NODELIST",
    "srun": 'export NODE=$4; shift 4; exec "$@"',
    # As with Debian's /etc/hosts, a node's own name leads to loopback.
    "getent": '[ "${NODE:-one}" = "$2" ] && echo "127.0.1.1 STREAM" || echo "$HEAD STREAM"',
    "ray": 'echo "ray $*" >> calls',
    "python": '[ "$1" = -m ] && echo "python $*" >> calls || echo token',
}


def sbatch(folder, head, *arguments):
    for name, script in COMMANDS.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    variables = {"PATH": f"{folder}:{os.defpath}", "SLURM_JOB_NODELIST": "one two", "HEAD": head}
    command = ["bash", DEPLOY / "slurm.sbatch", *arguments]
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


def test_slurms_nodes_join_the_head_and_the_users_settings_stand(tmp_path):
    done = sbatch(tmp_path, "10.0.0.1", "run.yaml", "cluster.wait=5")
    assert done.returncode == 0, done.stderr
    calls = (tmp_path / "calls").read_text()
    assert "--node-ip-address=10.0.0.1" in calls and "start --address=10.0.0.1:6379" in calls
    assert "python -m prefray train run.yaml cluster.wait=5\n" in calls


def test_a_head_that_the_other_nodes_cannot_find_is_refused(tmp_path):
    done = sbatch(tmp_path, "127.0.1.1", "run.yaml")
    assert done.returncode and "two has no address for one" in done.stderr
    assert not (tmp_path / "calls").exists()


def test_the_rayjob_authenticates_with_a_token():
    job = yaml.safe_load((DEPLOY / "rayjob.yaml").read_text())
    assert job["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}
