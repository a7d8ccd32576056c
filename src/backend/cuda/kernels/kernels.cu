/* All the CUDA kernels. They become one image that the driver loads, so the program links no CUDA library. */
#ifdef __CUDACC__
#include "backend/cuda/kernels/primitives.cuh"
#endif

#include "backend/cuda/kernels/attention_wide.cuh"
#include "backend/cuda/kernels/chain.cuh"
#include "backend/cuda/kernels/experts.cuh"
#include "backend/cuda/kernels/heads.cuh"
#include "backend/cuda/kernels/matmul/matmul_float_wide.cuh"
#include "backend/cuda/kernels/matmul/matmul_tile.cuh"
#include "backend/cuda/kernels/matmul/matvec.cuh"
#include "backend/cuda/kernels/recurrence.cuh"
#include "backend/cuda/kernels/rows.cuh"
#include "backend/cuda/kernels/selection.cuh"
#include "backend/cuda/kernels/streams.cuh"
#include "backend/cuda/kernels/top_k.cuh"

EACH_KERNEL(DEFINE_KERNEL)
