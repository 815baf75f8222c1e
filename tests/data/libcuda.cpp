// As much of the CUDA driver as `pyshmem doctor` calls: three GPUs, of which the last is old and on its own.
#include <cstdio>
#include <cstdlib>

template <class T>
static int give(T* result, T value) {
  *result = value;
  return 0;
}

extern "C" {
int cuInit(unsigned) { return std::getenv("NO_DEVICE") ? 100 : 0; }
int cuGetErrorName(int, const char** name) { return give(name, "CUDA_ERROR_NO_DEVICE"); }
int cuDriverGetVersion(int* version) { return give(version, 12080); }
int cuDeviceGetCount(int* count) { return give(count, 3); }
int cuDeviceGet(int* device, int ordinal) { return give(device, ordinal); }
int cuDeviceGetName(char* name, int size, int device) {
  return !std::snprintf(name, size, "Model %d", device);
}
int cuDeviceGetPCIBusId(char* id, int size, int device) {
  return !std::snprintf(id, size, "0000:0%d:00.0", device);
}
int cuDeviceTotalMem_v2(size_t* bytes, int) { return give(bytes, size_t{80} << 30); }
int cuDeviceCanAccessPeer(int* can, int a, int b) { return give(can, int{a < 2 && b < 2}); }
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  constexpr int kMajor = 75, kMinor = 76, kDmaBuf = 124;
  if (attribute == kDmaBuf) return 1;  // as a driver that predates it does
  return give(value, attribute == kMajor ? (device < 2 ? 9 : 6) : attribute != kMinor);
}
}
