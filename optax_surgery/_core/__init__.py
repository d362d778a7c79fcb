"""What every other folder needs, and which knows of no method and no kind of rows.

Checks on arguments, paths into trees and Flax's boxes, what an array's type says of its
mesh, random keys, the tasks' names, and arithmetic that stays finite at any scale.
"""
