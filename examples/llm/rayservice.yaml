# A model with its cluster. It fills the group at its maximum, which leaves no room for an upgrade.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: summary
spec:
  serveConfigV2: |
    applications:
      - name: summary
        import_path: ray.serve.llm:build_openai_app
        args:
          llm_configs:
            - model_loading_config:
                model_id: summary-1.5b
              accelerator_type: L4
              deployment_config:
                autoscaling_config: {min_replicas: 1, max_replicas: 4, target_ongoing_requests: 16}
  rayClusterConfig:
    enableInTreeAutoscaling: true
    autoscalerOptions:
      version: v2
      env:
        - name: HELIOSTAT_POLICY
          value: |
            prices: {headgroup: 0.20, l4: 1.60}
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: ray
              image: rayproject/ray-llm:2.56.0-py312-cu130
              resources:
                limits: {cpu: 2, memory: 8Gi}
    workerGroupSpecs:
      - groupName: l4
        minReplicas: 0
        maxReplicas: 2
        rayStartParams:
          resources: '"{\"accelerator_type:L4\": 1}"'
        template:
          spec:
            nodeSelector:
              cloud.google.com/gke-accelerator: nvidia-l4
            containers:
              - name: ray
                image: rayproject/ray-llm:2.56.0-py312-cu130
                resources:
                  limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 2}
