# The chart's certificate from cert-manager, for a release named heliostat with
# `tls.existingSecret: heliostat-certificate`. Any certificate from this issuer may connect, though
# it still needs a token.
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: heliostat
spec:
  secretName: heliostat-certificate
  issuerRef: {kind: Issuer, name: my-private-ca} # It must put ca.crt in the Secret.
  usages: [digital signature, server auth, client auth]
  dnsNames: [heliostat-autoscaler, heliostat-instances, heliostat-state, heliostat-telemetry]
  # For `kubectl exec` and `kubectl port-forward`.
  ipAddresses: [127.0.0.1]
