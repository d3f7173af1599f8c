"""Take Python off the path of each op, in blocks that do the same in every step.

A block's first calls are recorded as usual. One is proven to be repeatable, and the next is a
`rehearsal`, from which a `script` is written. Later calls run with no mode and no hook at all. When
one returns, the script finds its saves in the autograd graph, puts the same entries on the tape,
and drops what the plan drops. Until then the block holds all that it saves, so only modules that
the plan calls `roomy` get a script.
"""
