"""Taking a step.

Each parameter's record has a lasting `Row`, which a `Step` checks and renews on its own. A `Plan`
sorts the rows of the parameters that have gradients into batches, and the driver launches those.
"""
