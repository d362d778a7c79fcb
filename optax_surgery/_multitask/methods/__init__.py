"""The published methods, a family to a file, each written as its paper has it.

Most are a function from `Geometry` to weights. None sees a kernel or a mesh.
"""
