#!/usr/bin/env bash
# Start Ray on an allocation and train. Not yet run under Slurm.
#   sbatch deploy/slurm.sbatch configs/70b-four-nodes.yaml [key=value ...]
#SBATCH --job-name=prefray
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --signal=B:TERM@900
set -euo pipefail

mapfile -t nodes < <(scontrol show hostnames "$SLURM_JOB_NODELIST")
# Another node looks the head up, since a node's own name often leads to 127.0.1.1.
head=$(srun -N1 -n1 -w "${nodes[-1]}" getent ahostsv4 "${nodes[0]}" | awk 'NR == 1 {print $1}') || true
if [[ -z $head || ($head == 127.* && ${#nodes[@]} -gt 1) ]]; then
  echo "${nodes[-1]} has no address for ${nodes[0]} other than loopback" >&2
  exit 1
fi
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_USAGE_STATS_ENABLED=0

srun -N1 -n1 -w "${nodes[0]}" \
  ray start --head --node-ip-address="$head" --port=6379 --include-dashboard=false --block &
for _ in {1..60}; do
  ray health-check --address="$head:6379" 2>/dev/null && break
  sleep 5
done
for node in "${nodes[@]:1}"; do
  srun -N1 -n1 -w "$node" ray start --address="$head:6379" --block &
done

export RAY_ADDRESS="$head:6379"
python - "${#nodes[@]}" <<'PYTHON'
import sys, time, ray

ray.init(logging_level="error")
deadline = time.monotonic() + 600
while (joined := sum(node["Alive"] for node in ray.nodes())) < int(sys.argv[1]):
    if time.monotonic() > deadline:
        sys.exit(f"only {joined} of {sys.argv[1]} nodes joined Ray in 10 minutes")
    time.sleep(1)
PYTHON

# Fifteen minutes before the limit, the signal reaches this process alone, which saves and exits.
# Submitting the same command again resumes.
exec python -m prefray train "$@"
