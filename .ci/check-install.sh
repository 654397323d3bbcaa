#!/usr/bin/env bash
# Installs prefray with no extras into a new environment, from a wheel and then from git, and trains
# with each outside the checkout.
#
#   .ci/check-install.sh VENV    VENV has the dev extra, and makes the tiny model
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
dev=$(realpath -s "$1")/bin/python
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

(cd "$root" && "$dev" -c "from tests.helpers import save_model; save_model('$work/model')") >/dev/null
cd "$work"
unset PYTHONPATH RAY_ADDRESS
git clone -q "$root" source
"$dev" -m pip wheel -q --no-deps -w wheel ./source
"$dev" -m venv clean
clean/bin/pip install -q --no-compile wheel/*.whl
cat > run.yaml <<EOF
cache_dir: null
model: {name: model}
data: {train: source/examples/brevity.jsonl, chat_template: true}
EOF

# As in tests/conftest.py, Ray stays on loopback and off the network.
echo '{}' >ray_bootstrap_config.yaml
train() {
  HOME=$work RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/ \
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 RAY_worker_niceness=0 GLOO_SOCKET_IFNAME=lo \
    HF_HUB_OFFLINE=1 clean/bin/prefray train run.yaml "$@"
}

train output=from-wheel
test -s from-wheel/report.html
message=$(train output=refused trainer.backend=deepspeed 2>&1 || true)
grep -F 'pip install ".[deepspeed]"' <<<"$message"

clean/bin/pip install -q --force-reinstall --no-deps "git+file://$root"
train output=from-git model.lora={}
test -s from-git/model/adapter_model.safetensors
