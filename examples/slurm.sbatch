#!/usr/bin/env bash
# Trains one run on Slurm. The run saves when the job is preempted or nears its time limit. See docs/cluster.md.
#
#   sbatch examples/slurm.sbatch config.yaml output_dir=/shared/runs/first
#
#SBATCH --job-name=ray-grpo
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# Without a token, anyone who can reach the nodes could run code as you.
RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_MODE=token RAY_AUTH_TOKEN
export HEAD_PORT=$((20000 + SLURM_JOB_ID % 10000))
HEAD_NODE=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
export RAY_ADDRESS=$HEAD_NODE:$HEAD_PORT

on_each_node() {
    set -euo pipefail
    # Slurm sends SIGTERM to every process. Ray's processes must stay alive until the driver has saved.
    local start=(env --block-signal=TERM ray start --num-cpus "$SLURM_CPUS_ON_NODE" --disable-usage-stats)
    if [ "$SLURM_PROCID" != 0 ]; then
        until ray health-check --address "$RAY_ADDRESS" 2>/dev/null; do sleep 2; done
        exec "${start[@]}" --address "$RAY_ADDRESS" --block
    fi
    "${start[@]}" --head --port "$HEAD_PORT" --include-dashboard=false
    # Wait for all nodes, because the run plans only for the nodes that are up.
    python -c "
import time, ray
ray.init()
while len(ray.nodes()) < $SLURM_JOB_NUM_NODES:
    time.sleep(2)"
    exec grpo train "$@"
}
export -f on_each_node

# The driver runs inside the srun step, because Slurm signals the step. The other nodes stop 10 s after the driver.
srun --ntasks-per-node=1 --cpus-per-task="$SLURM_CPUS_ON_NODE" --wait=10 bash -c 'on_each_node "$@"' bash "$@"
