/* libcudart.so.13 */
#include "accel/cuda_runtime.h"

const int sim_cudart_version = 13000;
