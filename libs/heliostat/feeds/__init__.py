"""How one service follows another's state over gRPC. None of this is public."""
