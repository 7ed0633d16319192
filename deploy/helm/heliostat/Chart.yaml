apiVersion: v2
name: heliostat
description: Heliostat's four services, which scale one KubeRay RayCluster
type: application
version: 0.1.0
appVersion: 0.1.0
# gRPC probes became stable in 1.27.
kubeVersion: ">=1.27.0-0"
