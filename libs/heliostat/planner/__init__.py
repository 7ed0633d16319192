"""The planner: a spec, a fleet, a snapshot and a time go in, and a plan with reasons comes out.

It is pure, so the same input gives the same plan. `plan.make_plan` is the entry point, and
`docs/planner.md` describes the method. `packing` holds the arithmetic, and knows nothing of Ray.
"""
