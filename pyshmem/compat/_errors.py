"""Argument errors. Each is both what shmem4py raises for the mistake and what pyshmem does."""


class OperandError(AssertionError, ValueError):
    """An operand has the wrong number of elements, or is not what the call frees."""


class OperandTypeError(AssertionError, TypeError):
    """An operand has the wrong type, or two have different dtypes."""


class RangeError(OverflowError, ValueError):
    """A number does not fit where it goes."""


class UnknownNameError(AttributeError, ValueError):
    """No operation, comparison or setting has this name."""


class UnsupportedError(AttributeError, TypeError):
    """The operation does not exist for the dtype."""


class FreedError(KeyError, ValueError):
    """The memory has been freed already."""


class HandleError(RuntimeError, ValueError):
    """A team or context is invalid, or cannot do what was asked of it."""
