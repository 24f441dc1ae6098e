// Hints to the caches (PTX ISA 9.7.9.15-18). They change no value, and a bad address in one does not fault.
#include "sim/exec/decoder.h"

namespace sim {
namespace {

void decode_hint(Decoder& d) {
  d.ignore({"L1", "L2", "tensormap"});
  d.ignore_cache_hints();
  d.address(0, d.space());
  if (d.operand_count() > 1) d.source(1, Type::u32);
  d.run([](Warp&, Mask) {});
}

void decode_create_policy(Decoder& d) {
  d.ignore({"fractional", "range", "cvt", "L2", "global"});
  d.ignore_cache_hints();
  Operand out = d.dest(0, d.type({Type::b64}));
  d.term(d.operand_count() - 1);
  d.run([=](Warp& warp, Mask lanes) {
    for (int lane : Lanes{lanes}) warp.set(out, lane, 0);
  });
}

const Opcodes kOpcodes = {
    {"prefetch", decode_hint},
    {"prefetchu", decode_hint},
    {"applypriority", decode_hint},
    {"discard", decode_hint},
    {"cp.async.bulk.prefetch", decode_hint},
    {"createpolicy", decode_create_policy},
};

}  // namespace
}  // namespace sim
