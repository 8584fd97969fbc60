# Installs ray-grpo for one job, on a cluster whose image lacks it. In the folder that you submit, which may be the clone:
#
#   pip wheel --no-deps --wheel-dir .ray-grpo CLONE && cp CLONE/constraints.txt .ray-grpo/
#   ray job submit --runtime-env CLONE/examples/runtime-env.yaml --working-dir . -- python -m pipeline train config.yaml
#
# The cluster needs Ray 2.61.0 and Python 3.11 or later, on Linux. Its Ray is kept, and with any other version the job
# fails at setup. Ray skips what .gitignore names, so .ray-grpo and the wheel must not be in there.
# No key belongs in this file: Ray shows a runtime env to everyone who can list jobs.
pip:
  packages:
    # A node reuses its install until this list changes, whatever the files hold. Count up for each new wheel.
    - "# build 1"
    - --constraint ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/.ray-grpo/constraints.txt
    # Without GPUs, drop [vllm]. Packages that your rewards import go below.
    - ${RAY_RUNTIME_ENV_CREATE_WORKING_DIR}/.ray-grpo/ray_grpo-0.1.0-py3-none-any.whl[vllm]

config:
  setup_timeout_seconds: 1800 # each node downloads torch and vLLM

env_vars:
  # `ray job stop` waits this long for the step to end and be saved. Ray's default is 3 seconds.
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
