#include "sim/instructions/lanewise.h"

namespace sim {

Operand exact_source(Decoder& d, size_t index, Type type) {
  Operand operand = d.source(index, type);
  if ((operand.bits > 32) != (bits_of(type) > 32))
    d.fail(cat("operand ", index + 1, " must have ", bits_of(type), " bits"));
  return operand;
}

void each_lane(Decoder& d, Type out_type, const std::vector<Type>& types, Scalar f) {
  Operand out = d.dest(0, out_type);
  std::vector<Operand> in;
  for (Type type : types) in.push_back(d.source(in.size() + 1, type));
  d.run([=](Warp& warp, Mask lanes) {
    u64 values[4] = {};
    for (int lane : Lanes{lanes}) {
      for (size_t i = 0; i < in.size(); ++i) values[i] = extend(warp.get(in[i], lane), types[i]);
      warp.set(out, lane, extend(f(values), out_type));
    }
  });
}

}  // namespace sim
