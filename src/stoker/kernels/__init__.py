"""Arithmetic on images and on their files. Arrays go in and out, and the GIL is not held.

Each kernel gives the very bytes of the library that it stands in for. `jit` builds the kernels, and
`simd` has the explicit vectors that they use.
"""
