"""The instances service: the cluster spec, the instance lifecycle and the providers."""
