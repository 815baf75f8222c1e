// Compiles a loop once more for wider vectors, and picks by the processor when the library is loaded.
#pragma once

#ifdef __x86_64__
#define PYSHMEM_CLONED [[gnu::target_clones("avx2", "default")]]
#else
#define PYSHMEM_CLONED
#endif
