# A CPU head with GPU workers that come and go with the trials, for KubeRay 1.5.1 or later. See docs/clusters.md.
# Fill in YOUR-IMAGE, built from deploy/Dockerfile, then: kubectl apply -f deploy/kuberay.yaml
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tunesemble
spec:
  rayVersion: 2.61.0
  # The operator makes a token, keeps it in the Secret `tunesemble`, and gives it to all of Ray's containers.
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2
    idleTimeoutSeconds: 300

  headGroupSpec:
    serviceType: ClusterIP  # Reach the dashboard with `kubectl port-forward`.
    rayStartParams:
      num-cpus: "0"  # It runs the driver, but no trials.
      disable-usage-stats: "true"
    template:
      metadata:
        annotations:
          cluster-autoscaler.kubernetes.io/safe-to-evict: "false"  # A job ends with its head.
      spec:
        restartPolicy: Never  # The autoscaler takes each pod to be one life of a node.
        securityContext: &pod
          runAsNonRoot: true
          seccompProfile: {type: RuntimeDefault}
        containers:
          - name: ray-head
            image: &image YOUR-IMAGE
            securityContext: &container
              allowPrivilegeEscalation: false
              capabilities: {drop: [ALL]}
            # The bucket's keys, and for the head perhaps HF_TOKEN and MLFLOW_TRACKING_URI.
            envFrom: &secrets
              - secretRef: {name: tunesemble-env}
            env:
              # Without it, Ray would still report that its usage statistics are off.
              - {name: RAY_USAGE_STATS_REPORT_URL, value: ""}
              # The autoscaler's container may start well after the dashboard.
              - {name: TUNESEMBLE_NODE_WAIT, value: "120"}
            resources:
              requests: {cpu: "4", memory: 16Gi}
              limits: {cpu: "4", memory: 16Gi}

  workerGroupSpecs:
    - groupName: gpu
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          securityContext: *pod
          automountServiceAccountToken: false
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: *image
              securityContext: *container
              envFrom: *secrets
              resources:
                requests: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
                limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
