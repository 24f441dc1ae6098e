// A persistent, warp-specialised bf16 matmul with 128x256x64 tiles: C = A * B^T, with f32 results.
#include <cuda.h>
#include <stdint.h>

constexpr int kStages = 4, kABytes = 128 * 64 * 2, kBBytes = 256 * 64 * 2, kStageBytes = kABytes + kBBytes;

__device__ __forceinline__ void wait(uint32_t barrier, uint32_t parity) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }"
               :: "r"(barrier), "r"(parity) : "memory");
}

__device__ __forceinline__ void load(uint32_t to, const CUtensorMap* map, int column, int row, uint32_t barrier) {
  asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];"
               :: "r"(to), "l"(map), "r"(column), "r"(row), "r"(barrier) : "memory");
}

__device__ __forceinline__ uint64_t descriptor(uint32_t address) {
  return (address & 0x3FFFF) >> 4 | uint64_t(1024 >> 4) << 32 | uint64_t(1) << 62;
}

#define EIGHT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define THIRTY_TWO(i) EIGHT(i), EIGHT(i + 8), EIGHT(i + 16), EIGHT(i + 24)
#define ACCUMULATOR THIRTY_TWO(0), THIRTY_TWO(32), THIRTY_TWO(64), THIRTY_TWO(96)
#define TEN(t) "%" #t "0, %" #t "1, %" #t "2, %" #t "3, %" #t "4, %" #t "5, %" #t "6, %" #t "7, %" #t "8, %" #t "9, "

__device__ __forceinline__ void multiply(float (&d)[128], uint64_t a, uint64_t b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16 {" TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5) TEN(6)
               TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127}, %128, %129, 1, 1, 1, 0, 0;"
               : ACCUMULATOR : "l"(a), "l"(b));
}

extern "C" __global__ __launch_bounds__(384) void hopper_matmul(const __grid_constant__ CUtensorMap a,
                                                                const __grid_constant__ CUtensorMap b, float* c, int m, int n, int k) {
  extern __shared__ __align__(1024) char memory[];
  const uint32_t tiles = __cvta_generic_to_shared(memory), full = tiles + kStages * kStageBytes, empty = full + 8 * kStages;
  if (threadIdx.x < kStages) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" :: "r"(full + 8 * threadIdx.x));
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 256;" :: "r"(empty + 8 * threadIdx.x));
  }
  __syncthreads();
  const int group = threadIdx.x / 128, columns = n / 256, steps = k / 64;
  uint32_t step = 0;
  for (int tile = blockIdx.x; tile < m / 128 * columns; tile += gridDim.x) {
    const int row = tile / columns * 128, column = tile % columns * 256;
    if (group == 2) {
      for (int i = 0; i < steps && threadIdx.x == 256; ++i, ++step) {
        const uint32_t stage = step % kStages;
        wait(empty + 8 * stage, (step / kStages + 1) % 2);
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" :: "r"(full + 8 * stage), "n"(kStageBytes));
        load(tiles + stage * kStageBytes, &a, 64 * i, row, full + 8 * stage);
        load(tiles + stage * kStageBytes + kABytes, &b, 64 * i, column, full + 8 * stage);
      }
      continue;
    }
    float d[128] = {};
    for (int i = 0; i < steps; ++i, ++step) {
      const uint32_t stage = step % kStages, first = tiles + stage * kStageBytes;
      wait(full + 8 * stage, step / kStages % 2);
      asm volatile("wgmma.fence.sync.aligned;" : ACCUMULATOR);
#pragma unroll
      for (int j = 0; j < 4; ++j) multiply(d, descriptor(first + group * kABytes / 2 + 32 * j), descriptor(first + kABytes + 32 * j));
      asm volatile("wgmma.commit_group.sync.aligned;");
      asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
      if (i > 0) asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(empty + 8 * ((step - 1) % kStages)));
    }
    asm volatile("wgmma.wait_group.sync.aligned 0;" : ACCUMULATOR :: "memory");
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(empty + 8 * ((step - 1) % kStages)));
    float* out = c + size_t(row + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4) * n + column + threadIdx.x % 4 * 2;
#pragma unroll
    for (int j = 0; j < 64; ++j) *reinterpret_cast<float2*>(out + j % 2 * 8 * n + j / 2 * 8) = {d[2 * j], d[2 * j + 1]};
  }
}
