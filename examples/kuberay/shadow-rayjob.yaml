# Heliostat in shadow mode, as a third container of the head pod. Ray's autoscaler scales as before.
# The same container and volume fit the head group of a RayService or a RayCluster.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: demo
  annotations:
    heliostat/policy: |
      prices: {small: 0.10, large: 0.32}
spec:
  entrypoint: >-
    python -c "import ray, time; ray.get([ray.remote(lambda: time.sleep(120)).remote() for _ in range(12)])"
  rayClusterSpec:
    rayVersion: "2.61.0"
    # kubectl create secret generic ray-token --from-literal auth_token=$(openssl rand -hex 32)
    authOptions: {mode: token, secretName: ray-token}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          containers:
            - name: ray-head # KubeRay takes the first container to be Ray's.
              image: rayproject/ray:2.61.0
              resources:
                limits: {cpu: "2", memory: 4Gi}
            # Give it no probes. It is then ready for as long as it runs, and it does not exit.
            - name: heliostat-shadow
              image: registry.example.com/heliostat:0.2.0 # Your build of deploy/image.
              command: [ray, kuberay-autoscaler]
              args: [--cluster-name=$(RAY_CLUSTER_NAME), --cluster-namespace=$(RAY_CLUSTER_NAMESPACE)]
              env:
                - {name: HELIOSTAT_MODE, value: shadow}
                - {name: HELIOSTAT_STATE_DIR, value: /var/lib/heliostat}
                # Ports that neither Ray nor a Heliostat in the autoscaler container uses.
                - {name: HELIOSTAT_LISTEN, value: "127.0.0.1:7470"}
                - {name: HELIOSTAT_HEALTH_LISTEN, value: "127.0.0.1:7471"}
                - {name: AUTOSCALER_METRIC_PORT, value: "7472"}
                # KubeRay gives Ray's token only to its own containers. Leave it out if there is none.
                - name: RAY_AUTH_TOKEN
                  valueFrom: {secretKeyRef: {name: ray-token, key: auth_token}}
                - name: RAY_CLUSTER_NAME
                  valueFrom: {fieldRef: {fieldPath: "metadata.labels['ray.io/cluster']"}}
                - name: RAY_CLUSTER_NAMESPACE
                  valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
              resources:
                limits: {cpu: 500m, memory: 512Mi}
              volumeMounts:
                - {name: heliostat-shadow, mountPath: /var/lib/heliostat}
          volumes:
            # Give it no sizeLimit: Kubernetes enforces that by evicting the whole pod.
            - {name: heliostat-shadow, emptyDir: {}}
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
