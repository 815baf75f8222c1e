// The enumerations that calls take, from Python and from kernels.
#pragma once

namespace pyshmem {

enum class Cmp { Eq, Ne, Gt, Ge, Lt, Le };

enum class Signal { Set, Add };

enum class Reduce { Sum, Prod, Min, Max, And, Or, Xor, Avg };

enum class Atomic { Fetch, Swap, CompareSwap, Add, And, Or, Xor, Min, Max };

}  // namespace pyshmem
