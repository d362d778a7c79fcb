"""Products, sums and sketches of plain `[rows, ...]` arrays, without copying them.

XLA reserves memory for a branch even if it is never taken, and on a CPU it fuses
nothing into a product or a sum. So an array that must first be scaled, masked or
widened is read a tile at a time. A kernel picks its form from the array's type and the
platform that it is compiled for, and never from the host's devices.
"""
