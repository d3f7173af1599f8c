"""Whether a call of a module must run the same ops as an earlier one did.

It must if its Python calls nothing that knows of the outside world (`purity`), all that this Python
can read is as it was (`guard`), and so are its arguments and torch's settings (`signature`). What
they do not understand counts as a difference.
"""


class NotRepeatable(Exception):
    """Why a module's calls cannot be told to be alike. It never reaches the user."""
