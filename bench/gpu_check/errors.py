"""The ways in which a check does not pass."""


class CheckError(Exception):
    """A check that failed. The first line is the verdict, and the rest is evidence."""


class CannotRunError(Exception):
    """A check that this machine cannot make."""
