"""KubeRay's objects as a cluster spec. Where Ray and the pod disagree, the pod is followed."""
