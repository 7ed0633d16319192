# A RayCluster that Heliostat scales from the head pod. Only the image differs from a stock one,
# and the annotation, which is optional.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: demo
  annotations:
    heliostat/policy: |
      prices: {small: 0.10, large: 0.32}
      start_timeout_s: 900
spec:
  rayVersion: "2.61.0"
  # Ray 2.61 does not start without a token. With this, KubeRay makes one.
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    version: v2 # It needs KubeRay 1.4 or later. On an older one, leave it out.
    image: registry.example.com/heliostat:0.2.0 # Your build of deploy/image.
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
    - groupName: large
      minReplicas: 0
      maxReplicas: 4
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray-worker
              image: rayproject/ray:2.61.0
              resources:
                limits: {cpu: "8", memory: 16Gi}
