// Passing arguments, and the functions that the driver provides: vprintf and __assertfail.
#pragma once

#include "sim/exec/decoder.h"

namespace sim {

struct CallSite {
  const Routine* caller;
  std::vector<Parameter> arguments, results;
};

// One lane's value of a parameter, on its way between two frames.
using Argument = Memory;

std::vector<Argument> read_arguments(Warp& warp, int lane, Operand frame, const std::vector<Parameter>& from);
void write_arguments(Warp& warp, int lane, Operand frame, const std::vector<Parameter>& to,
                     std::vector<Argument>& values);

void decode_system_call(Decoder& d, std::string_view name, const CallSite& site);

}  // namespace sim
