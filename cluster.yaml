# A Ray cluster on AWS. From the top of a clone:
#
#   pip wheel --no-deps --wheel-dir .ray-grpo . && cp constraints.txt .ray-grpo/
#   ray up cluster.yaml --disable-usage-stats
#
# Fill in YOUR_AMI and YOUR_BUCKET first. docs/cluster.md finds the one, and creates the other and the two instance
# profiles. No key belongs in this file.
cluster_name: ray-grpo
auth_mode: token # `ray up` copies ~/.ray/auth_token to every node, and creates it if need be
max_workers: 12
idle_timeout_minutes: 10 # a new node takes minutes to install, so it is not given up quickly

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false # a stopped node's disk is still billed, and the head's holds your keys

auth:
  ssh_user: ubuntu

docker:
  container_name: ray-grpo
  image: rayproject/ray:2.61.0-py311-cpu
  run_options:
    - --ulimit nofile=65536:65536
    # Only for the `code` reward, whose sandbox needs user namespaces. Docker's own profiles forbid those.
    # - --security-opt seccomp=unconfined
    # - --security-opt apparmor=unconfined

head_node_type: head

# A job reads `resources` and `labels` to tell a node that is yet to start from one that can never exist.
# Change them together with InstanceType.
available_node_types:
  # Ray places no work here. The job's driver runs here, holds the data in memory and calls the judges.
  head:
    resources: {CPU: 0}
    labels:
      ray.io/market-type: on-demand
    node_config:
      InstanceType: m6i.2xlarge
      # FILL IN: Ubuntu 22.04 with Docker, NVIDIA's container toolkit and a driver for CUDA 13 (580 or later).
      ImageId: &ami YOUR_AMI
      IamInstanceProfile: {Name: ray-grpo-head}
      BlockDeviceMappings: &disk
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}

  # Generators, learners and the coordinator. `tensor_parallel` needs a type with several GPUs.
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 8, GPU: 1, "accelerator_type:L40S": 1}
    labels:
      ray.io/accelerator-type: L40S
      ray.io/market-type: on-demand
    docker:
      worker_image: rayproject/ray:2.61.0-py311-cu130
    node_config:
      InstanceType: g6e.2xlarge
      ImageId: *ami
      IamInstanceProfile: {Name: ray-grpo-worker}
      BlockDeviceMappings:
        - DeviceName: /dev/sda1
          Ebs: {VolumeSize: 500, VolumeType: gp3, Encrypted: true} # a model, its checkpoints and published weights

  # Reward workers go to the first label, and the coordinator avoids the second.
  rewards:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8}
    labels:
      ray-grpo/role: rewards
      ray.io/market-type: spot
    node_config:
      InstanceType: m6i.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *ami
      IamInstanceProfile: {Name: ray-grpo-worker}
      BlockDeviceMappings: *disk

file_mounts:
  /opt/ray-grpo: .ray-grpo

# Every node gets the same packages, because they exchange pickles.
setup_commands:
  - sudo apt-get update && sudo apt-get install --yes --no-install-recommends bubblewrap
  - >-
    pip install --no-cache-dir --constraint /opt/ray-grpo/constraints.txt
    "/opt/ray-grpo/ray_grpo-0.1.0-py3-none-any.whl[vllm]"
  # pip would keep an older build of the same version.
  - pip install --no-deps --force-reinstall /opt/ray-grpo/ray_grpo-0.1.0-py3-none-any.whl
head_setup_commands: [] # Ray's default installs boto3, which the image has

# `ray up` sets OMP_NUM_THREADS=1 for its commands, and every worker would inherit it.
head_start_ray_commands:
  - ray stop
  # FILL IN the bucket. A relative output_dir goes under GRPO_OUTPUT_ROOT. ~/keys.env is optional: see docs/cluster.md.
  - >-
    unset OMP_NUM_THREADS;
    if [ -f ~/keys.env ]; then set -a; . ~/keys.env; set +a; fi;
    GRPO_OUTPUT_ROOT=s3://YOUR_BUCKET/grpo
    RAY_JOB_STOP_WAIT_TIME_S=600
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - >-
    unset OMP_NUM_THREADS;
    RAY_JOB_STOP_WAIT_TIME_S=600
    ray start --address=$RAY_HEAD_IP:6379 --disable-usage-stats
