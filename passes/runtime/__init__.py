"""What runs inside a planned model.

The user's Python runs once. A dispatch mode (`recorder`) notes the ops that lead to dropped nodes
on a `tape`, and saved-tensor hooks (`hooks`) hand autograd a handle in the place of each such
tensor. In backward `replay` runs just the ops that lead to that tensor.
A module that drops only cheap results runs `unrecorded`, and is put on the tape `from_graph`.
Each tensor that comes back must have the checksum of the one that autograd would have held.
Reference counting frees everything: nothing here may form a cycle.
"""
