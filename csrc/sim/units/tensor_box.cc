#include "sim/units/tensor_box.h"

namespace sim {
namespace {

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
    add_run(0, map_.shared_bytes(begin), 0);
    for (s64 i = begin, step = map_.is_padded() ? 16 : width; i < end; i += step)
      add_run(map_.shared_bytes(i), std::min(step, end - i) * bits / 8, address + (first_ + i) * bits / 8);
    add_run(map_.shared_bytes(end), map_.shared_bytes(width) - map_.shared_bytes(end), 0);
    box.data_bytes += width * bits / 8;
    box.extent += std::max<u32>(map_.shared_bytes(width), map_.swizzle_bytes);  // A swizzled row takes its whole span.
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

Box plan_box(const TensorMap& map, BoxMode mode, std::span<const s64> coordinates, std::span<const s64> offsets) {
  BoxPlanner planner(map, coordinates[0]);
  planner.box.runs.reserve(map.rank > 1 ? map.box[1] : 1);
  if (mode == BoxMode::tile) plan_tile(map, coordinates, planner);
  else if (mode == BoxMode::im2col) plan_im2col(map, coordinates, offsets, planner);
  else
    for (size_t row = 1; row < coordinates.size(); ++row) planner.add_row(&coordinates[row - 1]);
  return std::move(planner.box);
}

}  // namespace sim
