# Trains one run on a cluster of its own. It needs KubeRay 1.6 or later on Kubernetes 1.30 or later:
#
#   kubectl apply -f examples/rayjob.yaml
#
# Fill in YOUR_IMAGE and YOUR_BUCKET first. The service account ray-grpo must exist and have access to the bucket.
# The node selectors are those of EKS's managed node groups. Never put a secret in this file. See docs/cluster.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: ray-grpo
spec:
  entrypoint: python -m pipeline train /home/ray/examples/gsm8k.yaml
  # To use your own config and rewards, zip their folder, and give the config's path relative to that folder:
  # runtimeEnvYAML: |
  #   working_dir: s3://YOUR_BUCKET/project.zip
  backoffLimit: 2 # each retry starts a new cluster and resumes from the last checkpoint
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600

  # The submitter follows the job's log. It avoids spot nodes, because KubeRay can fail the job if its node is lost.
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      nodeSelector: {eks.amazonaws.com/capacityType: ON_DEMAND}
      containers:
        - name: ray-job-submitter
          image: &image YOUR_IMAGE # FILL IN: built from examples/Dockerfile
          securityContext:
            seccompProfile: {type: RuntimeDefault}
          resources:
            requests: {cpu: 500m, memory: 512Mi, ephemeral-storage: 1Gi}
            limits: {memory: 1Gi}

  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token} # KubeRay creates the token in a Secret named after the cluster
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}

    # A job reads each group's `resources` and `labels` to decide whether to wait for the autoscaler or to fail at
    # once. Keep them in line with the container's limits and the node selector.

    # Ray schedules no work on the head. It runs the job's driver, which holds the data in memory and calls the judges.
    headGroupSpec:
      serviceType: ClusterIP # reach the dashboard with `kubectl port-forward`
      resources: {CPU: "0", GPU: "0"}
      labels:
        ray.io/market-type: on-demand
      template:
        spec:
          serviceAccountName: ray-grpo
          nodeSelector: {eks.amazonaws.com/capacityType: ON_DEMAND}
          containers:
            - name: ray
              image: *image
              env:
                # FILL IN the bucket. A relative output_dir goes under this URI.
                - {name: GRPO_OUTPUT_ROOT, value: "s3://YOUR_BUCKET/grpo"}
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "600"}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              envFrom: # only the head has the API keys, and the job passes them to the workers that need them
                - secretRef: {name: ray-grpo-keys, optional: true}
              securityContext: &profiles # all three groups use these profiles
                seccompProfile: {type: RuntimeDefault}
                # The `code` reward's sandbox needs user namespaces. To use it, replace the line above with these two.
                # seccompProfile: {type: Unconfined}
                # appArmorProfile: {type: Unconfined}
              resources:
                requests: {cpu: "4", memory: 24Gi, ephemeral-storage: 50Gi} # for the data and Ray's logs
                limits: {memory: 24Gi}

    workerGroupSpecs:
      # These pods run the generators and the learners. `tensor_parallel` needs a pod with several GPUs.
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 4
        resources: {CPU: "7", GPU: "1", "accelerator_type:L40S": "1"}
        labels:
          ray.io/accelerator-type: L40S
          ray.io/market-type: on-demand
        template:
          spec:
            serviceAccountName: ray-grpo
            nodeSelector:
              eks.amazonaws.com/capacityType: ON_DEMAND
              node.kubernetes.io/instance-type: g6e.2xlarge
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray
                image: *image
                securityContext: *profiles
                resources:
                  requests: {ephemeral-storage: 400Gi} # for the model, checkpoints and weight copies
                  limits: {cpu: "7", memory: 52Gi, nvidia.com/gpu: "1"}

      # Reward workers go to the pods that have the label `ray-grpo/role: rewards`.
      - groupName: rewards
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        resources: {CPU: "7", GPU: "0"}
        labels:
          ray-grpo/role: rewards
          ray.io/market-type: spot
        template:
          spec:
            serviceAccountName: ray-grpo
            nodeSelector: {eks.amazonaws.com/capacityType: SPOT}
            containers:
              - name: ray
                image: YOUR_IMAGE-rewards # FILL IN: the target `rewards` of examples/Dockerfile
                securityContext: *profiles
                resources:
                  requests: {ephemeral-storage: 20Gi}
                  limits: {cpu: "7", memory: 24Gi}
