// Everyday CUDA, as an independent test of the simulator.
#include <cooperative_groups.h>
#include <cuda_fp16.h>
#include <cuda_pipeline.h>
#include <mma.h>

namespace cg = cooperative_groups;
#define KERNEL extern "C" __global__ void

KERNEL tree_sum(const float* in, float* out) {
  __shared__ float partial[256];
  partial[threadIdx.x] = in[blockIdx.x * 512 + threadIdx.x] + in[blockIdx.x * 512 + 256 + threadIdx.x];
  for (int half = 128; half; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) partial[threadIdx.x] += partial[threadIdx.x + half];
  }
  if (threadIdx.x == 0) out[blockIdx.x] = partial[0];
}

// The last block to finish adds up the others' sums.
__device__ unsigned finished;
KERNEL last_block_sum(const int* in, int* partial, int* out) {
  __shared__ bool is_last;
  int sum = __reduce_add_sync(~0u, in[blockIdx.x * 32 + threadIdx.x]);
  if (threadIdx.x == 0) {
    partial[blockIdx.x] = sum;
    __threadfence();
    is_last = atomicInc(&finished, gridDim.x - 1) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();
  if (is_last) *out = __reduce_add_sync(~0u, threadIdx.x < gridDim.x ? partial[threadIdx.x] : 0);
}

// Each block spins for the total of the block after it, which starts later.
KERNEL chained_scan(const int* in, int* out, int* totals, int* ready) {
  __shared__ int warp_sums[4], carried;
  int index = (gridDim.x - 1 - blockIdx.x) * 128 + threadIdx.x, value = in[index];
  for (int step = 1; step < 32; step *= 2) {
    int below = __shfl_up_sync(~0u, value, step);
    if (threadIdx.x % 32 >= step) value += below;
  }
  if (threadIdx.x % 32 == 31) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  for (int warp = 0; warp < threadIdx.x / 32; ++warp) value += warp_sums[warp];
  if (threadIdx.x == 127) {
    carried = 0;
    if (blockIdx.x + 1 < gridDim.x) {
      while (!atomicAdd(&ready[blockIdx.x + 1], 0)) continue;
      __threadfence();
      carried = totals[blockIdx.x + 1];
    }
    totals[blockIdx.x] = carried + value;
    __threadfence();
    atomicExch(&ready[blockIdx.x], 1);
  }
  __syncthreads();
  out[index] = value + carried;
}

KERNEL locked_count(int* lock, int* count) {
  while (atomicCAS(lock, 0, 1)) continue;
  __threadfence();
  *count += threadIdx.x;
  __threadfence();
  atomicExch(lock, 0);
}

KERNEL histogram(const unsigned char* in, unsigned* out, int n) {
  __shared__ unsigned counts[256];
  counts[threadIdx.x] = 0;
  __syncthreads();
  for (int i = blockIdx.x * 256 + threadIdx.x; i < n; i += gridDim.x * 256) atomicAdd(&counts[in[i]], 1);
  __syncthreads();
  atomicAdd(&out[threadIdx.x], counts[threadIdx.x]);
}

KERNEL transpose(const float* in, float* out, int n) {
  __shared__ float tile[32][33];
  for (int y = threadIdx.y; y < 32; y += 8) tile[y][threadIdx.x] = in[(blockIdx.y * 32 + y) * n + blockIdx.x * 32 + threadIdx.x];
  __syncthreads();
  for (int y = threadIdx.y; y < 32; y += 8) out[(blockIdx.x * 32 + y) * n + blockIdx.y * 32 + threadIdx.x] = tile[threadIdx.x][y];
}

KERNEL bitonic_sort(int* values) {
  extern __shared__ int keys[];
  const int i = threadIdx.x;
  keys[i] = values[i];
  for (int size = 2; size <= blockDim.x; size *= 2)
    for (int step = size / 2; step; step /= 2) {
      __syncthreads();
      if (int j = i ^ step; j > i && (keys[i] > keys[j]) == !(i & size)) {
        int kept = keys[i];
        keys[i] = keys[j], keys[j] = kept;
      }
    }
  __syncthreads();
  values[i] = keys[i];
}

KERNEL compact(const int* in, int* out, int* counts) {
  int value = in[threadIdx.x];
  unsigned kept = __ballot_sync(~0u, value % 3 == 0);
  if (value % 3 == 0) out[threadIdx.x / 32 * 32 + __popc(kept & ((1u << threadIdx.x % 32) - 1))] = value;
  counts[threadIdx.x] = __syncthreads_count(value % 3 == 0) + __popc(__match_any_sync(~0u, value % 3));
}

// Recursion, calls through pointers, a local array, constant memory and a switch.
__constant__ int kPrimes[8] = {2, 3, 5, 7, 11, 13, 17, 19};
__device__ __noinline__ int fibonacci(int n) { return n < 2 ? n : fibonacci(n - 1) + fibonacci(n - 2); }
__device__ __noinline__ int triangle(int n) { return n * (n + 1) / 2; }
__device__ int (*kFunctions[2])(int) = {fibonacci, triangle};
__device__ __noinline__ void fill(int* table, int n) {
  for (int i = 0; i < 8; ++i) table[i] = kPrimes[i] * n;
}
KERNEL calls(const int* in, int* out) {
  int n = in[threadIdx.x], table[8];
  fill(table, n);
  out[threadIdx.x] = kFunctions[n % 2](n) + table[n % 8];
}

KERNEL library_math(const double* in, double* out) {
  double x = in[threadIdx.x];
  out[threadIdx.x] = sin(1e6 * x) + exp(x) + pow(fabs(x), 1.5) + erf(x) + atan2(x, 2.0);
}

KERNEL wmma_matmul(const half* a, const half* b, float* c, int n) {
  using namespace nvcuda::wmma;
  fragment<matrix_a, 16, 16, 16, half, row_major> left;
  fragment<matrix_b, 16, 16, 16, half, col_major> right;
  fragment<accumulator, 16, 16, 16, float> sum;
  fill_fragment(sum, 0);
  for (int k = 0; k < n; k += 16) {
    load_matrix_sync(left, a + blockIdx.y * 16 * n + k, n);
    load_matrix_sync(right, b + blockIdx.x * 16 * n + k, n);
    mma_sync(sum, left, right, sum);
  }
  store_matrix_sync(c + blockIdx.y * 16 * n + blockIdx.x * 16, sum, n, mem_row_major);
}

KERNEL pipelined_smooth(const float* in, float* out, int steps) {
  __shared__ float stages[2][128];
  auto fetch = [&](int step) {
    if (step < steps) __pipeline_memcpy_async(&stages[step % 2][threadIdx.x], in + step * 128 + threadIdx.x, 4);
    __pipeline_commit();
  };
  fetch(0);
  for (int step = 0; step < steps; ++step) {
    fetch(step + 1);
    __pipeline_wait_prior(1);
    __syncthreads();
    out[step * 128 + threadIdx.x] = stages[step % 2][threadIdx.x] + stages[step % 2][(threadIdx.x + 1) % 128];
    __syncthreads();
  }
}

KERNEL __cluster_dims__(4) cluster_rotate(const int* in, int* out) {
  __shared__ int mine[64];
  cg::cluster_group cluster = cg::this_cluster();
  mine[threadIdx.x] = in[blockIdx.x * 64 + threadIdx.x];
  cluster.sync();
  out[blockIdx.x * 64 + threadIdx.x] = cluster.map_shared_rank(mine, (cluster.block_rank() + 1) % 4)[threadIdx.x];
  cluster.sync();
}
