// Passes a call's arguments and results between registers and stack frames.
#pragma once

#include "sim/exec/warp.h"

namespace sim {

struct CallSite {
  const Routine* caller;
  std::vector<Parameter> arguments, results;
};

// One lane's value of a parameter, on its way between two frames.
using Argument = Memory;

inline u64 word_of(const Argument& argument) { return read_word(argument.data, 8); }

std::vector<Argument> read_arguments(Warp& warp, int lane, Operand frame, const std::vector<Parameter>& from);
void write_arguments(Warp& warp, int lane, Operand frame, const std::vector<Parameter>& to,
                     std::vector<Argument>& values);

}  // namespace sim
