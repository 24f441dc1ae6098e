#include "sim/units/tensor_map.h"

namespace sim {
namespace {

constexpr Type kElementTypes[] = {Type::u8,  Type::u16, Type::u32, Type::s32,  Type::u64, Type::s64,
                                  Type::f16, Type::f32, Type::f64, Type::bf16, Type::f32, Type::f32,
                                  Type::f32, Type::u4,  Type::u4,  Type::u8};

// These types spread each 16 elements over 16 bytes of shared memory.
bool is_padded(const TensorMap& map) { return map.type >= u8(TensorType::k16U4Align16B); }
u32 shared_bytes(const TensorMap& map, u32 elements) {
  return is_padded(map) ? elements : elements * map.element_bits() / 8;
}

class BoxPlanner {
 public:
  BoxPlanner(const TensorMap& map, s64 first_column) : map_(map), first_(first_column) {}

  // Appends the row at these coordinates of dimensions 1 and up.
  void add_row(const s64* at) {
    u64 address = map_.address;
    bool inside = true;
    for (int dim = 1; dim < map_.rank; ++dim) {
      inside &= at[dim] >= 0 && at[dim] <= map_.last_index[dim];
      address += at[dim] * map_.byte_strides[dim - 1];
    }
    s64 width = map_.box[0], bits = map_.element_bits();
    s64 begin = inside ? std::clamp<s64>(-first_, 0, width) : width;
    s64 end = std::clamp<s64>(s64{map_.last_index[0]} + 1 - first_, begin, width);
    add_run(0, shared_bytes(map_, begin), 0);
    for (s64 i = begin, step = is_padded(map_) ? 16 : width; i < end; i += step)
      add_run(shared_bytes(map_, i), std::min(step, end - i) * bits / 8, address + (first_ + i) * bits / 8);
    add_run(shared_bytes(map_, end), shared_bytes(map_, width) - shared_bytes(map_, end), 0);
    box.data_bytes += width * bits / 8;
    box.extent += std::max<u32>(shared_bytes(map_, width), map_.swizzle_bytes);  // A swizzled row takes its whole span.
  }

  Box box;

 private:
  void add_run(u32 offset, u32 bytes, u64 address) {
    if (bytes) box.runs.push_back({box.extent + offset, bytes, address});
  }

  const TensorMap& map_;
  s64 first_;
};

void plan_tile(const TensorMap& map, std::span<const s64> start, BoxPlanner& planner) {
  s64 at[TensorMap::kMaxRank] = {};
  std::ranges::copy(start, at);
  for (int dim = 0; dim < map.rank;) {
    planner.add_row(at);
    for (dim = 1; dim < map.rank && (at[dim] += map.element_strides[dim]) >= start[dim] + map.box[dim]; ++dim)
      at[dim] = start[dim];
  }
}

// The filter's base walks through the bounding box, and on into the next image. The offsets pick a filter tap.
void plan_im2col(const TensorMap& map, std::span<const s64> start, std::span<const s64> offsets, BoxPlanner& planner) {
  s64 base[TensorMap::kMaxRank] = {}, at[TensorMap::kMaxRank] = {};
  std::ranges::copy(start, base);
  int batch = map.rank - 1;
  for (int pixel = 0; pixel < map.box[1]; ++pixel) {
    for (int dim = 1; dim <= batch; ++dim) at[dim] = base[dim] + (size_t(dim) <= offsets.size() ? offsets[dim - 1] : 0);
    planner.add_row(at);
    int dim = 1;
    for (;
         dim < batch && (base[dim] += map.element_strides[dim]) > s64{map.last_index[dim]} + map.upper_corner[dim - 1];
         ++dim)
      base[dim] = map.lower_corner[dim - 1];
    if (dim == batch) ++base[batch];
  }
}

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
  u32 row = shared_bytes(*this, box[0]);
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

Box plan_box(const TensorMap& map, BoxMode mode, std::span<const s64> coordinates, std::span<const s64> offsets) {
  BoxPlanner planner(map, coordinates[0]);
  if (mode == BoxMode::tile) plan_tile(map, coordinates, planner);
  else if (mode == BoxMode::im2col) plan_im2col(map, coordinates, offsets, planner);
  else
    for (size_t row = 1; row < coordinates.size(); ++row) planner.add_row(&coordinates[row - 1]);
  return std::move(planner.box);
}

}  // namespace sim
