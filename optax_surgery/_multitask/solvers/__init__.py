"""Small dense solvers for matrices of cosines, which are often singular.

They have fixed shapes, run on the device, and are right to rounding error.
"""
