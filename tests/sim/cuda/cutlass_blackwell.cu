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
  auto matrix = [](auto* data, auto... extents) {
    return make_tensor(make_gmem_ptr(data), make_layout(make_shape(extents...), LayoutRight{}));
  };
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
