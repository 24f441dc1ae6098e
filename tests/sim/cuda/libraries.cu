// Kernels built on CUB, cooperative groups and libcu++, whose PTX is nobody's here.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>

#include <cub/block/block_radix_sort.cuh>
#include <cub/block/block_reduce.cuh>
#include <cub/block/block_scan.cuh>
#include <cuda/atomic>
#include <cuda/barrier>

namespace cg = cooperative_groups;
#define KERNEL extern "C" __global__ void

KERNEL radix_sort(int* values) {
  using Sort = cub::BlockRadixSort<int, 128, 4>;
  __shared__ Sort::TempStorage storage;
  auto& mine = *reinterpret_cast<int(*)[4]>(values + 4 * threadIdx.x);
  Sort(storage).Sort(mine);
}

KERNEL scan_and_reduce(int* values) {
  using Scan = cub::BlockScan<int, 96>;
  using Reduce = cub::BlockReduce<int, 96, cub::BLOCK_REDUCE_RAKING>;
  __shared__ Scan::TempStorage scanning;
  __shared__ Reduce::TempStorage reducing;
  int value = values[threadIdx.x], total = Reduce(reducing).Sum(value);
  Scan(scanning).InclusiveSum(value, values[threadIdx.x]);
  if (threadIdx.x == 0) values[96] = total;
}

KERNEL group_sums(int* values) {
  int value = values[threadIdx.x];
  if (threadIdx.x % 16 < 8) value = cg::reduce(cg::tiled_partition<8>(cg::this_thread_block()), value, cg::plus<int>());
  else if (threadIdx.x % 2) value = cg::coalesced_threads().size();
  values[threadIdx.x] = value;
}

KERNEL barrier_copy(const int* in, int* out, int* total) {
  __shared__ alignas(16) int tile[256];
#pragma nv_diag_suppress static_var_with_dynamic_init
  __shared__ cuda::barrier<cuda::thread_scope_block> loaded;
  cg::thread_block block = cg::this_thread_block();
  if (threadIdx.x == 0) init(&loaded, block.size());
  block.sync();
  cuda::memcpy_async(block, tile, in, cuda::aligned_size_t<16>(512), loaded);
  cuda::memcpy_async(block, tile + 128, in + 128, cuda::aligned_size_t<4>(512), loaded);
  loaded.arrive_and_wait();
  out[threadIdx.x] = tile[255 - threadIdx.x];
  cuda::atomic_ref<int, cuda::thread_scope_device>(*total).fetch_add(tile[threadIdx.x]);
}
