# A RayCluster that reports to the hub of hub-values.yaml, with all that the admission policy would
# add written out. The same fields fit a RayJob or a RayService. First copy the hub's CA, which is
# no secret, to the cluster's namespace:
#
#   CA=$(kubectl get secret -n heliostat heliostat-tls -o jsonpath='{.data.ca\.crt}')
#   kubectl create configmap heliostat-hub --from-literal "ca.crt=$CA"
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: demo
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions:
    image: registry.example.com/heliostat:0.2.0 # Your build of deploy/image.
    env:
      - {name: HELIOSTAT_HUB, value: "heliostat-hub.heliostat.svc:7464"}
      # Without the ConfigMap the cluster still scales, and `status` says why it does not report.
      - name: HELIOSTAT_HUB_CA
        valueFrom: {configMapKeyRef: {name: heliostat-hub, key: ca.crt, optional: true}}
    volumeMounts:
      - {name: heliostat-hub-token, mountPath: /var/run/secrets/heliostat-hub, readOnly: true}
  headGroupSpec:
    rayStartParams: {num-cpus: "0"}
    template:
      spec:
        containers:
          - name: ray-head
            image: rayproject/ray:2.61.0
            resources:
              limits: {cpu: "2", memory: 4Gi}
        volumes:
          # Only the hub accepts this token, and only for reports about this namespace.
          - name: heliostat-hub-token
            projected:
              sources: [{serviceAccountToken: {audience: heliostat-hub, path: token}}]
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
