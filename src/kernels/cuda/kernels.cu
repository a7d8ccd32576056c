/* The GPU's code. It is built into one image that the driver loads, so the program links no CUDA library. */
#ifdef __CUDACC__
#include "kernels/cuda/primitives.cuh"
#endif

#include "kernels/cuda/attention.cuh"
#include "kernels/cuda/decode.cuh"
#include "kernels/cuda/product.cuh"
#include "kernels/cuda/recurrence.cuh"
#include "kernels/cuda/sift.cuh"
#include "kernels/cuda/steps.cuh"

EACH_KERNEL(DEFINE_KERNEL)
