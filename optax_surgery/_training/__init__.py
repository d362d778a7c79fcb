"""Conveniences for a training loop: `TrainState`, old checkpoints, and trees.

It is the top layer, since opening a checkpoint needs the families' states.
"""
