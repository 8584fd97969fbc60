# One run on a cluster of its own, for KubeRay 1.6 or later on Kubernetes 1.30 or later:
#
#   kubectl apply -f examples/rayjob.yaml
#
# Fill in YOUR_IMAGE and YOUR_BUCKET first. The service account ray-grpo must exist and have access to the bucket.
# The node selectors are those of EKS's managed node groups. No key belongs in this file. See docs/cluster.md.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: ray-grpo
spec:
  entrypoint: python -m pipeline train /home/ray/examples/gsm8k.yaml
  # For a config and rewards of your own, zip their folder, and name the config relative to it:
  # runtimeEnvYAML: |
  #   working_dir: s3://YOUR_BUCKET/project.zip
  backoffLimit: 2 # each retry is a new cluster, which resumes from the last checkpoint
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600

  # The submitter follows the job's log. If its node is taken away, KubeRay can count the job as failed.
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
    authOptions: {mode: token} # KubeRay makes the token, in a Secret named after the cluster
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}

    # A job reads each group's `resources` and `labels` to tell a pod that is yet to start from one that can never
    # exist. Change them together with the container's limits and the node selector.

    # Ray places no work here. The job's driver runs here, holds the data in memory and calls the judges.
    headGroupSpec:
      serviceType: ClusterIP # the dashboard is reached by `kubectl port-forward`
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
                # FILL IN the bucket. A relative output_dir goes under this.
                - {name: GRPO_OUTPUT_ROOT, value: "s3://YOUR_BUCKET/grpo"}
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "600"}
                - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              envFrom: # only the head has the keys, and the job hands them to the workers that need them
                - secretRef: {name: ray-grpo-keys, optional: true}
              securityContext: &profiles # of all three groups
                seccompProfile: {type: RuntimeDefault}
                # Only for the `code` reward, whose sandbox needs user namespaces. Put these two in place of the line above.
                # seccompProfile: {type: Unconfined}
                # appArmorProfile: {type: Unconfined}
              resources:
                requests: {cpu: "4", memory: 24Gi, ephemeral-storage: 50Gi} # the data, and Ray's logs
                limits: {memory: 24Gi}

    workerGroupSpecs:
      # Generators, learners and the coordinator. `tensor_parallel` needs a pod with several GPUs.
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
                  requests: {ephemeral-storage: 400Gi} # a model, its checkpoints and published weights
                  limits: {cpu: "7", memory: 52Gi, nvidia.com/gpu: "1"}

      # Reward workers go to the first label, and the coordinator avoids the second.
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
                image: *image
                securityContext: *profiles
                resources:
                  requests: {ephemeral-storage: 20Gi}
                  limits: {cpu: "7", memory: 24Gi}
