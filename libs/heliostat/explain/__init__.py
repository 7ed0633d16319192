"""The parts of an explanation that both a cluster and a hub work out."""
