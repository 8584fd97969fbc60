# Installs ray-grpo for one job, on a cluster whose image lacks it. CLONE is the path of your clone.
# Run these commands in the folder that you submit, which may be the clone itself:
#
#   pip wheel --no-deps --wheel-dir .ray-grpo CLONE && cp CLONE/constraints.txt .ray-grpo/
#   ray job submit --runtime-env CLONE/examples/runtime-env.yaml --working-dir . -- python -m pipeline train config.yaml
#
# The cluster needs Ray 2.61.0 and Python 3.11 or later, on Linux. The job keeps the cluster's Ray, and fails during
# setup if that is another version. Ray does not upload what .gitignore names, so do not list .ray-grpo or the wheel
# there. GPU nodes need a C compiler and Python.h, which a runtime env cannot install. Never put a secret in this file:
# Ray shows a runtime env to everyone who can list jobs.
pip:
  packages:
    # A node reuses its installation until this list changes, so increase this number for each new wheel.
    - "# build 1"
    - --constraint ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/.ray-grpo/constraints.txt
    # Without GPUs, remove [vllm]. Add the packages that your rewards import below this entry.
    - ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/.ray-grpo/ray_grpo-0.1.0-py3-none-any.whl[vllm]

config:
  setup_timeout_seconds: 1800 # each node downloads torch and vLLM

env_vars:
  # `ray job stop` waits this long for the run to finish its step and save. Ray's default is 3 seconds.
  RAY_JOB_STOP_WAIT_TIME_S: "600"

# Ray refuses an upload over 100 MiB.
excludes:
  - runs
  - checkpoints
  - checkpoint-[0-9]*
  - .partial
  - wandb
  - .venv*
  - "*.env"
