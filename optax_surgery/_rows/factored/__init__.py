"""Leaves that hold a layer's inputs and cotangents, and not their outer products.

Products between such rows need only the factors. But the factors are arrays that a user
could alter, which `seal` prevents, and their terms may cancel, which `cancellation`
catches.
"""
