// The arithmetic of a mixture of experts on the CPU, for rows of floats.
#pragma once

#include <pyshmem/detail/collectives/reduction.h>

#include <span>

namespace pyshmem::core {

struct WeightedRow {
  const char* data;
  double weight;
};

// Adds the products in order, in float32 or wider. Each step is rounded by itself, as on the GPU.
void weighted_sum(DataType type, char* target, std::span<const WeightedRow> rows, u64 bytes);

double dot(DataType type, const char* one, const char* other, u64 bytes);

}  // namespace pyshmem::core
