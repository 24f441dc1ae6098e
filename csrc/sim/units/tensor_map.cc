#include "sim/units/tensor_map.h"

namespace sim {
namespace {

constexpr Type kElementTypes[] = {Type::u8,  Type::u16, Type::u32, Type::s32,  Type::u64, Type::s64,
                                  Type::f16, Type::f32, Type::f64, Type::bf16, Type::f32, Type::f32,
                                  Type::f32, Type::u4,  Type::u4,  Type::u8};

}  // namespace

int TensorMap::element_bits() const { return type == u8(TensorType::k16U6Align16B) ? 6 : bits_of(element_type()); }
Type TensorMap::element_type() const { return kElementTypes[type]; }

std::string TensorMap::problem() const {
  if (rank < (im2col ? 3 : 1) || rank > kMaxRank || type >= std::size(kElementTypes))
    return "its rank or element type is not valid";
  if (address == 0 || address % 16) return "its address is not a multiple of 16";
  u64 elements = 1;
  for (int dim = 0; dim < rank; ++dim) {
    if (dim && (byte_strides[dim - 1] % 16 || byte_strides[dim - 1] >> 40))
      return cat("its stride of ", byte_strides[dim - 1], " bytes is not a multiple of 16 below 2^40");
    if (element_strides[dim] < 1 || element_strides[dim] > 8) return "its element strides must be from 1 to 8";
    if (im2col && dim > 1) continue;
    int most = im2col && dim == 1 ? 1024 : 256;
    if (box[dim] < 1 || box[dim] > most)
      return cat("its box has an extent of ", box[dim], "; the range is 1 to ", most);
    elements *= dim && !im2col ? (box[dim] + element_strides[dim] - 1) / element_strides[dim] : box[dim];
  }
  u32 row = shared_bytes(box[0]);
  if (row == 0 || row % 16) return cat("a row of its box has ", row, " bytes, not a multiple of 16");
  if (swizzle_bytes != 0 && swizzle_bytes != 32 && swizzle_bytes != 64 && swizzle_bytes != 128)
    return "its swizzle is not 32, 64 or 128 bytes";
  if (swizzle_atom_shift > 2) return "its swizzle atom is not 16, 32 or 64 bytes";
  if (swizzle_bytes && row > swizzle_bytes)
    return cat("a row of its box has ", row, " bytes, more than its swizzle of ", swizzle_bytes);
  if (elements * element_bits() / 8 > 228 << 10) return "its box is larger than shared memory";
  return "";
}

TensorMap TensorMap::encode(const mgpu::call::TensorMap& from, u64 buffer_address, bool nan_fill) {
  size_t rank = from.dims.size();
  bool im2col = from.im2col.has_value();
  if (rank < 1 || rank > kMaxRank || from.byte_strides.size() != rank - 1 || from.element_strides.size() != rank ||
      (im2col ? from.im2col->lower_corner.size() + 2 != rank || from.im2col->upper_corner.size() + 2 != rank
              : from.box.size() != rank))
    throw InputError("a tensor map has 1 to 5 dimensions, and its strides and box must match them");
  auto narrow = [](u64 value, u64 most) { return std::min(value, most); };  // Still out of range, if it was.
  TensorMap map{};
  map.address = buffer_address + from.byte_offset;
  map.rank = rank, map.type = narrow(u64(from.type), 255), map.swizzle_bytes = narrow(from.swizzle_bytes, 255);
  map.im2col = im2col, map.nan_fill = nan_fill;
  for (size_t dim = 0; dim < rank; ++dim) {
    if (from.dims[dim] - 1 > ~u32{0})
      throw InputError(cat("a tensor map's extents go from 1 to 2^32, not ", from.dims[dim]));
    map.last_index[dim] = from.dims[dim] - 1;
    map.element_strides[dim] = narrow(from.element_strides[dim], 255);
    if (dim) map.byte_strides[dim - 1] = from.byte_strides[dim - 1];
    if (!im2col) map.box[dim] = narrow(from.box[dim], 65535);
  }
  if (im2col) {
    map.box[0] = narrow(from.im2col->channels, 65535), map.box[1] = narrow(from.im2col->pixels, 65535);
    std::ranges::copy(from.im2col->lower_corner, map.lower_corner);
    std::ranges::copy(from.im2col->upper_corner, map.upper_corner);
  }
  if (std::string problem = map.problem(); !problem.empty()) throw InputError("a tensor map is not valid: " + problem);
  return map;
}

}  // namespace sim
