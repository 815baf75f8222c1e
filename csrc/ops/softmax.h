// A step of attention's online softmax on the CPU, while each row of scores is in the nearest cache.
#pragma once

#include <cstdint>

namespace pyshmem::core {

// Turns a row's scores into weights relative to its peak, which it raises if need be, and updates the total
// of its weights. Returns what must multiply sums of the earlier weights. A peak starts finite.
float exponentiate(float* scores, int64_t count, float& peak, float& total);
double exponentiate(double* scores, int64_t count, double& peak, double& total);

}  // namespace pyshmem::core
