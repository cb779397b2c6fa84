"""The errors that every layer shares."""


class SetupError(RuntimeError):
    """This machine cannot do what was asked. The message gives the cause and the remedy."""


class UsageError(ValueError):
    """An argument that a command reports in one line, without a traceback."""


class CollectiveError(RuntimeError):
    """A collective failed, or passed its deadline. The ranks cannot go on together."""


class DivergenceError(RuntimeError):
    """Replicas that should be equal are not. Every rank raises it, and names the difference."""
