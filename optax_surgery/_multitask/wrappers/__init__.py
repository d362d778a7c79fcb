"""What changes where, when or how often another method runs.

Each takes a `Method`, and uses the smallest part of it that will do: its rule, its
weights or its whole step. `multi_steps` and `feature_surgery` make stacked gradients of
their own, so they call what they wrap as any user would.
"""
