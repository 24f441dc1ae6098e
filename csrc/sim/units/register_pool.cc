// setmaxnreg: the registers that a block's warps hand to each other (PTX ISA 9.7.19.5).
#include "sim/exec/decoder.h"

namespace sim {
namespace {

struct RegisterPool {
  s64 free = 0;  // Per-thread registers of one warp.
  std::map<u32, s64> held;
};

// Unless the kernel says, it is taken to start with the most registers that ptxas could have given it.
s64 initial_registers(const Warp& warp) {
  u64 blocks = std::clamp<u64>(warp.program.directive(".minnctapersm").value_or(1), 1, 32);
  u64 most = 65536 / blocks / round_up(warp.cluster.grid.shape.block.count(), 128);
  return std::min({most, warp.program.directive(".maxnreg").value_or(most), u64{256}}) / 8 * 8;
}

void decode_register_count(Decoder& d) {
  bool grows = d.required_choice({"dec", "inc"});
  d.type({Type::u32});
  s64 wanted = d.immediate(0);
  d.require(wanted >= 24 && wanted <= 256 && wanted % 8 == 0, "the count is a multiple of 8 from 24 to 256");
  d.converge();
  d.run([=](Warp& warp, Mask lanes) {
    RegisterPool& pool = warp.block.attachments.get<RegisterPool>();
    s64& held = pool.held.try_emplace(warp.index, initial_registers(warp)).first->second;
    auto ready = [=, &pool, &held] {
      if (grows && wanted - held > pool.free) return false;
      pool.free -= wanted - std::exchange(held, wanted);
      return true;
    };
    if (ready()) return;
    warp.suspend(lanes, {ready, [=, &pool, &held] {
                           return cat("for ", wanted - held,
                                      " more registers for each thread, but other warps have given up only ",
                                      pool.free);
                         }});
  });
}

const Opcodes kOpcodes = {{"setmaxnreg", decode_register_count}};

}  // namespace
}  // namespace sim
