// One tile of a product on Blackwell. Every descriptor, swizzle and tensor-memory address is worked out by CUTLASS.
// clang-format off
#include <cute/tensor.hpp>
#include <cute/arch/tmem_allocator_sm100.hpp>
#include <cutlass/arch/barrier.h>
// clang-format on

using namespace cute;
using Half = cutlass::half_t;
using Tf32 = cutlass::tfloat32_t;
constexpr auto kK = UMMA::Major::K, kMN = UMMA::Major::MN;

template <class T, class... Extents>
__device__ auto matrix(T* data, Extents... extents) {
  return make_tensor(make_gmem_ptr(data), make_layout(make_shape(extents...), LayoutRight{}));
}

// Copies this block's share of a row-major matrix to shared memory, and returns that tile.
template <class T, class Atom, class Global>
__device__ auto stage(char* bytes, Global global) {
  auto tile = make_tensor(make_smem_ptr(reinterpret_cast<T*>(bytes)), UMMA::tile_to_mma_shape(Atom{}, shape(global)));
  for (int i = threadIdx.x; i < size(tile); i += blockDim.x) tile(i) = global(i);
  return tile;
}

template <class T>
using Sum = conditional_t<std::is_integral_v<T>, int, float>;

// c[M][N] = a[M][64] b[N][64]^T. With a `Copy`, A goes through tensor memory.
template <class T, class Multiply, class AtomA, class AtomB, class Load, class Copy = void>
__device__ void multiply_tile(const T* a, const T* b, Sum<T>* c) {
  extern __shared__ __align__(1024) char bytes[];
  __shared__ uint64_t finished;
  __shared__ uint32_t columns;
  auto mma = make_tiled_mma(Multiply{});
  constexpr bool paired = size(typename decltype(mma)::AtomThrID{}) == 2;
  auto [m, n, k] = make_tuple(tile_size<0>(mma), tile_size<1>(mma), _64{});
  auto share = mma.get_slice(block_rank_in_cluster());
  auto staged = stage<T, AtomA>(bytes, share.partition_A(matrix(a, m, k)));
  auto left = share.make_fragment_A(staged);
  auto right = share.make_fragment_B(stage<T, AtomB>(bytes + 32768, share.partition_B(matrix(b, n, k))));
  auto out = share.partition_C(matrix(c, m, n));
  auto sums = share.make_fragment_C(out);

  conditional_t<paired, TMEM::Allocator2Sm, TMEM::Allocator1Sm> allocator;
  if (threadIdx.x < 32) allocator.allocate(256, &columns);
  if (threadIdx.x == 0) initialize_barrier(finished, 1);
  cutlass::arch::fence_view_async_shared();
  cluster_sync();
  sums.data() = columns;
  if (threadIdx.x < 32 && block_rank_in_cluster() == 0) {
    if constexpr (!std::is_void_v<Copy>) {
      left.data() = columns + 128;
      auto move = make_utccp_copy(Copy{}, left);
      auto whole = move.get_slice(0);
      if (elect_one_sync())
        copy(move, get_utccp_smem_desc_tensor<Copy>(whole.partition_S(staged)), whole.partition_D(left));
    }
    mma.accumulate_ = UMMA::ScaleOut::Zero;
    for (int step = 0; step < size<2>(left); ++step) {
      gemm(mma, left(_, _, step), right(_, _, step), sums);
      mma.accumulate_ = UMMA::ScaleOut::One;
    }
    if constexpr (paired) cutlass::arch::umma_arrive_multicast_2x1SM(&finished, 3);
    else cutlass::arch::umma_arrive(&finished);
  }
  wait_barrier(finished, 0);

  auto load = make_tmem_copy(Load{}, sums);
  auto thread = load.get_slice(threadIdx.x);
  auto values = make_tensor<Sum<T>>(shape(thread.partition_D(out)));
  copy(load, thread.partition_S(sums), values);
  copy(values, thread.partition_D(out));
  cluster_sync();
  if (threadIdx.x < 32) allocator.release_allocation_lock(), allocator.free(columns, 256);
}

#define PRODUCT(name, T, ...) \
  extern "C" __global__ void name(const T* a, const T* b, Sum<T>* c) { multiply_tile<T, __VA_ARGS__>(a, b, c); }

PRODUCT(pair_256, Half, SM100_MMA_F16BF16_2x1SM_SS<Half, Half, float, 256, 128, kK, kK>,
        UMMA::Layout_K_SW128_Atom<Half>, UMMA::Layout_K_SW64_Atom<Half>, SM100_TMEM_LOAD_32dp32b32x)
PRODUCT(pair_128, Half, SM100_MMA_F16BF16_2x1SM_SS<Half, Half, float, 128, 128, kMN, kMN>,
        UMMA::Layout_MN_SW32_Atom<Half>, UMMA::Layout_MN_SW128_Atom<Half>, SM100_TMEM_LOAD_16dp256b4x)
PRODUCT(unswizzled_64, Half, SM100_MMA_F16BF16_SS<Half, Half, float, 64, 32, kK, kMN>, UMMA::Layout_K_INTER_Atom<Half>,
        UMMA::Layout_MN_INTER_Atom<Half>, SM100_TMEM_LOAD_16dp128b4x)
PRODUCT(transposed_tf32, Tf32, SM100_MMA_TF32_SS<Tf32, Tf32, float, 128, 64, kMN, kK>,
        UMMA::Layout_MN_SW128_32B_Atom<Tf32>, UMMA::Layout_K_SW32_Atom<Tf32>, SM100_TMEM_LOAD_16dp64b8x)
PRODUCT(integers, int8_t, SM100_MMA_S8_SS<int8_t, int8_t, int, 128, 32, kK, kMN>, UMMA::Layout_K_SW64_Atom<int8_t>,
        UMMA::Layout_MN_SW32_Atom<int8_t>, SM100_TMEM_LOAD_32dp32b8x)
PRODUCT(pair_negated_copy, Half, SM100_MMA_F16BF16_2x1SM_TS<Half, Half, float, 256, 32, kK, kK, UMMA::ScaleIn::Neg>,
        UMMA::Layout_K_SW128_Atom<Half>, UMMA::Layout_K_SW128_Atom<Half>, SM100_TMEM_LOAD_32dp32b8x,
        SM100_UTCCP_128dp256bit_2cta)

// The same for 128 rows of which `kept` holds two elements in four. `places` has a nibble for each four, in a byte.
extern "C" __global__ void sparse(const Half* kept, const Half* b, const uint8_t* places, float* c) {
  using Multiply = SM100_MMA_F16BF16_SS_SPARSE<Half, Half, float, 128, 16, kK, kK>;
  extern __shared__ __align__(1024) char bytes[];
  __shared__ uint64_t finished;
  __shared__ uint32_t columns;
  auto dense = make_tiled_mma(SM100_MMA_F16BF16_SS<Half, Half, float, 128, 16, kK, kK>{}).get_slice(0);
  auto share = make_tiled_mma(Multiply{}).get_slice(0);
  auto left = dense.make_fragment_A(
      stage<Half, UMMA::Layout_K_SW64_Atom<Half>>(bytes, dense.partition_A(matrix(kept, _128{}, _32{}))));
  auto right = share.make_fragment_B(
      stage<Half, UMMA::Layout_K_INTER_Atom<Half>>(bytes + 32768, share.partition_B(matrix(b, _16{}, _64{}))));
  auto sums = share.make_fragment_C(share.partition_C(matrix(c, _128{}, _16{})));
  auto metadata = make_tensor<UMMA::tmem_e_frg<Half>>(Shape<Shape<_128, _32>, _1, _2>{});

  TMEM::Allocator1Sm allocator;
  if (threadIdx.x < 32) allocator.allocate(32, &columns);
  if (threadIdx.x == 0) initialize_barrier(finished, 1);
  __syncthreads();
  uint32_t own_lanes = columns + (threadIdx.x / 32 << 21);
  sums.data() = columns, metadata.data() = columns + 16;
  uint64_t word = 0;
  for (int i = 0; i < 128 * 16; ++i) {
    int bit = metadata.layout()(make_coord(i / 16, i % 8 * 4), 0, i / 8 % 2);
    if (bit / TMEM::DP_b{} == threadIdx.x) word |= uint64_t{places[i]} << bit % TMEM::DP_b{};
  }
  SM100_TMEM_STORE_32dp32b2x::copy(uint32_t(word), uint32_t(word >> 32), own_lanes + 16);
  cutlass::arch::fence_view_async_tmem_store();
  cutlass::arch::fence_view_async_shared();
  __syncthreads();
  if (threadIdx.x < 32) {
    MMA_Traits<Multiply> traits;
    auto tile = sums(_, 0, 0);
    for (int step = 0; step < 2; ++step) {
      traits.accumulate_ = UMMA::ScaleOut(step);
      mma_unpack(traits.with(metadata(_, 0, step)), tile, left(_, 0, step), right(_, 0, step), tile);
    }
    cutlass::arch::umma_arrive(&finished);
  }
  wait_barrier(finished, 0);
  for (int n = 0; n < 16; ++n)
    SM100_TMEM_LOAD_32dp32b1x::copy(own_lanes + n, reinterpret_cast<uint32_t&>(c[threadIdx.x * 16 + n]));
  __syncthreads();
  if (threadIdx.x < 32) allocator.free(columns, 32);
}
