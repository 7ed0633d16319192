# A RayCluster that the Helm chart scales, with chart-values.yaml.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: demo
spec:
  rayVersion: "2.61.0"
  authOptions:
    mode: token
  # With this off, the operator would delete pods of its own choice when `replicas` falls.
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2 # It needs KubeRay 1.4 or later. On an older one, leave it out.
    image: registry.example.com/heliostat:0.2.0 # Your build of deploy/image.
    env:
      - {name: HELIOSTAT_SIDECAR, value: idle}
    resources:
      limits: {cpu: 50m, memory: 64Mi}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        # If Heliostat's image is private, the head pod needs the registry's Secret:
        # imagePullSecrets: [{name: my-registry}]
        containers:
          - name: ray-head
            image: rayproject/ray:2.61.0
            resources:
              limits: {cpu: "2", memory: 4Gi}
  workerGroupSpecs:
    - groupName: small
      minReplicas: 0
      maxReplicas: 10
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-worker
              image: rayproject/ray:2.61.0
              resources:
                limits: {cpu: "2", memory: 4Gi}
