// Fences (PTX ISA 9.7.13.4). A store is visible at once here, so only the checker heeds them.
#include "sim/exec/decoder.h"

namespace sim {
namespace {

void decode_fence(Decoder& d) {
  d.ignore({"mbarrier_init", "sync_restrict::shared::cta", "sync_restrict::shared::cluster"});
  d.flag("gl");
  Ordering ordering = d.ordering({true, true, Scope::gpu});
  d.run([=](Warp& warp, Mask) {
    if (warp.observer) warp.observer->fence(warp, ordering.scope, ordering.acquire, ordering.release);
  });
}

void decode_proxy_fence(Decoder& d) {
  bool asynchronous = d.required_choice({"async", "async::generic", "alias", "tensormap::generic"}) < 2;
  Space space = d.flag_with_prefix("sync_restrict::") ? Space::shared : d.space();
  d.ordering();
  if (d.operand_count()) d.address(0, Space::generic), d.immediate(1);
  d.run([=](Warp& warp, Mask) {
    if (asynchronous && warp.observer) warp.observer->proxy_fence(warp, space);
  });
}

const Opcodes kOpcodes = {
    {"fence", decode_fence},
    {"membar", decode_fence},
    {"fence.proxy", decode_proxy_fence},
    {"membar.proxy", decode_proxy_fence},
};

}  // namespace
}  // namespace sim
