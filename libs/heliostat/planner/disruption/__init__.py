"""Decides which nodes to remove.

Each reason to remove a node is a *method*: a function that names candidates. All methods hand their
candidates to one `Removals`, which keeps to the minimums and the removal budget, and spares the
nodes that a job depends on. `plan.py` has their order.

To add a reason, write a function that yields `Candidate`s, and add it to one of the lists in
`plan.py`. Give it a `Code`, and describe that in `docs/reasons.md`.
"""
