"""Mixtures of experts, with shapes that do not depend on the routing.

`grouped` has the products of sorted rows. The rest serves a loop that picks each expert's rows:
`routing` follows it, `rows` pads what it picks, and `rowwise` lists what padding cannot change.
"""
