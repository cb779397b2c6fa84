"""Turns an unmodified torch optimizer into declared state and a branch-free rule.

The stages, in order:

- `tracing` runs the original on tensors and numbers that have no values, records what it does in
  a graph (`ir`), and guards whatever else it reads.
- `capture` does that from each layout of the state and down both sides of each branch, and merges
  the runs into one graph.
- `lowering` splits that into a rule for each parameter, and verifies them against the original.
- `captured` runs the rules in the engine. `following` captures again when the user changes things.

Where a stage refuses, `optimizer` lets the original step as itself, `uncaptured`. In mid-run,
`hand_over` gives it the state.
"""
