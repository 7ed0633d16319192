"""The planner: a view of the cluster and a time go in, and a plan with reasons comes out.

It is pure, so the same input gives the same plan. Start reading at `plan.py`. `packing` holds the
arithmetic, and knows nothing of Ray. `docs/planner.md` describes the method.
"""
