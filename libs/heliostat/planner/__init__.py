"""The planner: a spec, a fleet, a snapshot and a time go in, and a plan with reasons comes out.

It is pure, so the same input gives the same plan. `plan.make_plan` makes one plan, and
`rounds.plan_round` one of a series. `packing` holds the arithmetic, and knows nothing of Ray.
`docs/planner.md` describes the method.
"""
