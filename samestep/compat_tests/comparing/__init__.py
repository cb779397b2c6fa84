"""`samestep compare`: tells rounding from a fault, and finds the operation at fault.

`comparison` gives each backend a row, by a `verdict` that rests on `runs`. Each of those is a
process of the `workers`, where `factories` or `scripts` train under the `instruments`: an
`observer` that keeps `summaries`, and `draws` that all runs share. Runs with other `rounding` give
the `band` that a backend must stay in. Outside it, or where it is wide, the `audit` has a
`referee` judge each call, and `causes` explains a difference that no one call makes.
"""
