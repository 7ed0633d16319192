apiVersion: v2
name: heliostat
description: Heliostat's four services, which scale one KubeRay RayCluster, or a hub for many
type: application
version: 0.2.0
appVersion: 0.2.0
# gRPC probes became stable in 1.27.
kubeVersion: ">=1.27.0-0"
