"""Turns an unmodified torch optimizer into declared state and a branch-free rule.

The stages, in order:

- `recording` and `numbers` run the original on tensors and numbers that have no values, and
  write what it does into a `graph`. It meets the user's parameters through `stand_ins`, and
  `watching` has `guards` follow whatever else it reaches.
- `machine` runs it from each of the `layouts` that its state can have. `exploring` takes it
  down both sides of each branch, and `merging` joins those runs into one.
- `program` cuts that into a rule for each parameter, which `rewrites` puts in portable operations.
- `verification` compares the result with the original, and `captured` hands it to the engine.
  `following` starts again whenever the user has changed something.

Where a stage refuses, `optimizer` lets the original step as itself, `uncaptured`. In mid-run,
`hand_over` gives it the state.
"""
