"""`heliostat fill-secrets`, which the Helm chart runs to make its tokens and certificates."""
