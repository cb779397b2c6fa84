"""Mends of ATen operators, registered as kernels of a vendor's device.

They sit above autograd, which derives their gradients, and so also catch calls from inside torch
and from `backward()`. `table` lists them by vendor, and `kernels` registers them.
"""
