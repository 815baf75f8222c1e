// Checks for the C++ tests. One that fails ends the process at once, whatever other threads are doing.
#pragma once

#include <cstdio>
#include <cstdlib>

#define EXPECT(...)                                                                  \
  do {                                                                               \
    if (!(__VA_ARGS__)) {                                                            \
      std::fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #__VA_ARGS__); \
      std::abort();                                                                  \
    }                                                                                \
  } while (false)
