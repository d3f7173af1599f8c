"""Choose keep, offload or recompute for each node: the least time within the budget.

The forward is cut into cells (`chain`). For each distinct run of cells, an ILP over its nodes
gives a menu of options (`menus`, `nesting`). A second ILP picks runs that cover the forward, and
an option for each (`selection`). `search` checks the result with the simulator.
"""
