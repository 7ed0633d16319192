"""The source that is fed by heartbeats from any gRPC client."""
