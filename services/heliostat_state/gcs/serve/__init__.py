"""What the GCS shows of Ray Serve.

When a node drains, Serve starts a successor for each replica on it, and stops the old replica once
the new one serves. Serve keeps its own state in pickles, which we never load. `checkpoint` picks
out who deployed each application. All else comes from the GCS's records of Serve's actors.
"""
