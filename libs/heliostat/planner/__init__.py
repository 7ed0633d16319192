"""The planner: a view of the cluster and a time go in, and a plan with reasons comes out.

It is pure, so the same input gives the same plan. Start reading at `plan.py`. `packing` holds the
arithmetic, and knows nothing of Ray.

`demand` and `supply` prepare the input, `history` learns from earlier rounds, `scale_up` decides
launches, `disruption` decides removals, and `explain` words the reasons.

Ray places work by its own rules, so a tight plan can leave a remainder, which later rounds buy for.
A node that pending work fits on is never removed meanwhile.
"""
