#include "sim/units/shared_operand.h"

#include "sim/units/tensor_core.h"
#include "sim/units/tensor_map.h"

namespace sim {

void ElementFormat::decompress(const u8* chunk, u8* out) const {
  for (int i = 0; i < 16; ++i) {
    int bit = i * padded_bits;
    out[i] = bit_field(chunk[bit / 8] | chunk[bit / 8 + 1] << 8, bit % 8, padded_bits) << (6 - padded_bits);
  }
}

void ElementFormat::unpack(const u8* bytes, int chunks, float* out) const {
  if (padded_bits != 4) return unpack_elements(bytes, type, chunks * per_chunk(), out);
  for (int i = 0; i < chunks * 16; i += 2) {
    u8 pair = bit_field(bytes[i], 2, 4) | bit_field(bytes[i + 1], 2, 4) << 4;
    unpack_elements(&pair, type, 2, out + i);
  }
}

namespace {

std::vector<u32> find_chunks(Warp& warp, u64 descriptor, int per_chunk, int first_row, int rows, bool mn_major,
                             int depth_bytes) {
  constexpr u32 kSpans[] = {16, 128, 64, 32};
  bool wide_atoms = descriptor >> 61 == 1 && warp.program.architecture >= 100;
  u32 start = bit_field(descriptor, 0, 14) << 4, leading = bit_field(descriptor, 16, 14) << 4;
  u32 stride = bit_field(descriptor, 32, 14) << 4, span = wide_atoms ? 128 : kSpans[descriptor >> 62];
  u32 phase = bit_field(descriptor, 49, 3) << 7, per_span = span / kChunkBytes, atom = wide_atoms ? 32 : 16;
  int per_row = depth_bytes / kChunkBytes, lines = wide_atoms ? 4 : 8;
  std::vector<u32> chunks;
  chunks.reserve(per_row * rows);
  auto add = [&](u32 offset) { chunks.push_back(swizzled(start + offset - phase, span, atom) + phase); };
  for (int row = first_row; !mn_major && row < first_row + rows; ++row)
    for (int i = 0; i < per_row; ++i) add(row / 8 * stride + row % 8 * span + i * (span == 16 ? leading : kChunkBytes));
  for (int k = 0; mn_major && k < per_row * per_chunk; ++k)
    for (u32 group = first_row / per_chunk, end = (first_row + rows) / per_chunk; group < end; ++group)
      add(k % lines * span + (span == 16 ? group * stride + k / lines * leading
                                         : (group & (per_span - 1)) * kChunkBytes +
                                               (group >> std::countr_zero(per_span)) * leading + k / lines * stride));
  auto [least, most] = std::ranges::minmax(chunks);
  for (u32 chunk : {least, most}) warp.resolve(Space::shared, chunk & low_bits(kRankShift), kChunkBytes, 1, false, 0);
  if (most >> kRankShift)
    warp.fault(Kind::invalid_operand, cat("the matrix descriptor ", Hex{descriptor}, " is not valid."));
  return chunks;
}

struct KnownOperands {
  std::map<std::tuple<u64, int, int, int, bool, int>, std::pair<std::vector<u32>, Footprint>> by_descriptor;
};

}  // namespace

SharedOperand::SharedOperand(Warp& warp, u64 descriptor, ElementFormat format, int first_row, int rows, bool mn_major,
                             int depth_bytes)
    : format(format), rows(rows), mn_major(mn_major) {
  std::tuple key{descriptor, format.per_chunk(), first_row, rows, mn_major, depth_bytes};
  auto& [offsets, cells] = warp.cluster.attachments.get<KnownOperands>().by_descriptor[key];
  if (offsets.empty()) {
    offsets = std::apply([&](auto... parts) { return find_chunks(warp, parts...); }, key);
    for (u32 offset : offsets) cells.add(offset);
  }
  chunks = offsets, footprint = &cells;
}

void SharedOperand::announce(Warp& warp, Mask lanes, const Access& access, Memory& shared) const {
  if (!warp.observer || !footprint) return;
  if (!format.padded_bits) return warp.observer->sweep(warp, lanes, access, shared, *footprint);
  for (u32 chunk : chunks) warp.observe(lanes, access, {&shared, chunk}, format.data_bytes());
}

void SharedOperand::unpack(Memory& shared, float* out, const std::function<void(int)>& undefined) const {
  u8 bytes[256 * 64];  // The most rows, by the most bytes of k.
  int per_chunk = format.per_chunk(), data_bytes = format.data_bytes();
  const u8 *data = shared.data, *marks = shared.undefined.empty() ? nullptr : shared.undefined.data();
  u8* next = bytes;
  u64 any_undefined = 0;
  for (u32 chunk : chunks) {
    if (format.padded_bits) format.decompress(data + chunk, next);
    else std::memcpy(next, data + chunk, kChunkBytes);
    if (marks) any_undefined |= read_word(marks + chunk, 8) | read_word(marks + chunk + 8, 8);
    next += kChunkBytes;
  }
  for (size_t i = 0; any_undefined && i < chunks.size(); ++i) {
    Place chunk{&shared, chunks[i]};
    if (!chunk.has_undefined(data_bytes)) continue;
    if (!mn_major) undefined(i / (chunks.size() / rows));
    for (int j = 0; mn_major && j < per_chunk; ++j)
      if ((chunk + j * data_bytes / per_chunk).is_undefined(bytes_of(format.type))) undefined(i * per_chunk % rows + j);
  }
  format.unpack(bytes, chunks.size(), out);
}

}  // namespace sim
