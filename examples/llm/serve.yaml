# Two models behind one ingress. They fit cluster.yaml, even during an upgrade.
applications:
  - name: assistants
    import_path: ray.serve.llm:build_openai_app
    args:
      llm_configs:
        - model_loading_config:
            model_id: chat-70b
            model_source: /models/chat-70b
          accelerator_type: H100
          engine_kwargs: {tensor_parallel_size: 4}
          deployment_config:
            autoscaling_config: {min_replicas: 1, max_replicas: 3, target_ongoing_requests: 32}
        - model_loading_config:
            model_id: team/summary-1.5b
          accelerator_type: L4
          lora_config:
            dynamic_lora_loading_path: s3://example-bucket/adapters
          deployment_config:
            num_replicas: 2
