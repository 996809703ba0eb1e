/* libnvidia-ml.so.1: libfabric counts devices through it first, and a real one would report none. */
#include "accel/cuda.h"

// clang-format off
ENTRY(nvmlInit_v2, (void), CUDA_OK)
ENTRY(nvmlShutdown, (void), CUDA_OK)
ENTRY(nvmlDeviceGetCount_v2, (unsigned int *count), STORE(count, srdlab_accel_count()))
// clang-format on
