# Every node uses this image. Build it from the top of a clone:
#
#   docker build --file examples/Dockerfile --tag YOUR_IMAGE .
#
# The pinned torch is built for CUDA 13. GPU hosts need NVIDIA's driver 580 or later.
FROM rayproject/ray:2.61.0-py311-cu130

# The `code` reward's sandbox needs bubblewrap.
USER root
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap \
    && rm -rf /var/lib/apt/lists/*
USER 1000

COPY --chown=ray:users . /tmp/ray-grpo
RUN pip install --no-cache-dir --constraint /tmp/ray-grpo/constraints.txt "/tmp/ray-grpo[vllm]" \
    && mv /tmp/ray-grpo/examples /home/ray/examples \
    && rm -rf /tmp/ray-grpo

# `ray job stop` waits this long for the run to finish its step and save. Ray's default is 3 seconds.
ENV RAY_JOB_STOP_WAIT_TIME_S=600
ENV RAY_USAGE_STATS_ENABLED=0 VLLM_NO_USAGE_STATS=1 HF_HUB_DISABLE_TELEMETRY=1
