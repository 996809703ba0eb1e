/* libcudart.so.12 */
#include "accel/cuda_runtime.h"

const int sim_cudart_version = 12090;
