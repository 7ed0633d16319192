"""Conversion between protobuf messages and the model. Messages go no further in than this."""
