"""OpenSHMEM 1.5 as shmem4py spells it. Importing this module starts the PE; `rc` can prevent that.

Operands are contiguous NumPy arrays, read in memory order whatever their shapes, and `size=None` means
as many elements as the smaller operand has.
"""

# ruff: noqa: F403
from ._atomics import *
from ._collectives import *
from ._handles import *
from ._life import *
from ._life import start_on_import as _start_on_import
from ._locks import *
from ._memory import *
from ._rma import *
from ._waits import *

_start_on_import()
