#include "sim/check/traffic.h"

namespace sim {
namespace {

constexpr u32 kBanks = 32, kBankBytes = 4, kSectorBytes = 32;

// The distinct values of offset / unit, in order.
std::span<u64> distinct_units(Mask lanes, const Place* places, u32 unit, u64* storage) {
  u64* end = storage;
  for (int lane : Lanes{lanes}) *end++ = places[lane].offset >> std::countr_zero(unit);
  if (!std::is_sorted(storage, end)) std::sort(storage, end);
  return {storage, std::unique(storage, end)};
}

// Wide accesses are served 128 bytes' worth of lanes at a time. In each such group a bank gives one word per wavefront.
u32 bank_conflicts(Mask lanes, const Place* places, u32 bytes) {
  u32 unit = std::max(bytes, kBankBytes), group = kBanks * kBankBytes / unit, conflicts = 0;
  u64 storage[kLanes];
  for (u32 first = 0; first < kLanes; first += group) {
    u8 words[kBanks] = {}, wavefronts = 1;
    for (u64 index : distinct_units(lanes & low_bits(group) << first, places, unit, storage))
      wavefronts = std::max(wavefronts, ++words[index & (group - 1)]);
    conflicts += wavefronts - 1;
  }
  return conflicts;
}

bool is_uncoalesced(Mask lanes, const Place* places, u32 bytes) {
  u64 storage[kLanes];
  u64 needed = round_up(distinct_units(lanes, places, bytes, storage).size() * bytes, kSectorBytes) / kSectorBytes;
  return distinct_units(lanes, places, kSectorBytes, storage).size() > needed;
}

}  // namespace

void count_request(Traffic& traffic, Mask lanes, const Place* places, u32 bytes) {
  Space space = places[first_lane(lanes)].memory->space;
  if (space == Space::shared) {
    ++traffic.shared_requests;
    traffic.bank_conflicts += bank_conflicts(lanes, places, bytes);
  } else if (space == Space::global) {
    ++traffic.global_requests;
    traffic.uncoalesced += is_uncoalesced(lanes, places, bytes);
  }
}

}  // namespace sim
