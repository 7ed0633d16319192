"""What the GCS shows of Ray Serve.

When a node drains, Serve starts a successor for each replica on it, and stops the old replica once
the new one serves. Serve keeps its own state in pickles, which we do not read. All that we know of
it comes from the GCS's records of its actors.
"""
