"""How many calls the operations remember."""

import functools

# A training step of DenseNet makes several hundred different calls.
MAX_KNOWN_CALLS = 512

# A call that the PEs have agreed on must still have its plan, and may have made two.
plan_cache = functools.lru_cache(maxsize=2 * MAX_KNOWN_CALLS)
