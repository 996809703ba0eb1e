/* Inside libcudart.so. */
#ifndef SIM_ACCEL_CUDA_RUNTIME_H
#define SIM_ACCEL_CUDA_RUNTIME_H

#include "accel/cuda_api.h"

/* Each soname has a file that defines this. */
extern const int sim_cudart_version;

/* Fills in a cudaDeviceProp of CUDA 12 or 13. Returns an enum cuda_result. */
int sim_cudart_device_properties(void *properties, int device, int major_version);

#endif
