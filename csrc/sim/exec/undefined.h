// Follows never-written values through a warp's registers. It costs nothing until a load meets the first one.
#pragma once

#include "sim/exec/program.h"

namespace sim {

class UndefinedValues {
 public:
  struct Mark {
    Mask lanes = 0;
    const Instruction* origin = nullptr;  // What read the value from memory.
  };

  explicit UndefinedValues(u32 slots) : slots_(slots) {}
  bool any() const { return !marks_.empty(); }
  Mark of(Operand operand) const { return any() && !operand.constant ? marks_[operand.slot] : Mark{}; }
  // Of the lanes `written` to a slot, those in `undefined` now hold undefined values.
  void assign(u32 slot, Mask written, Mask undefined, const Instruction* origin) {
    if (!any() && !(undefined & written)) return;
    marks_.resize(slots_);
    marks_[slot].lanes = (marks_[slot].lanes & ~written) | (undefined & written);
    if (undefined & written) marks_[slot].origin = origin;
  }
  // Called before each instruction once any value is undefined. `active` includes lanes that the guard turns off.
  void propagate(Warp& warp, const Instruction& instruction, Mask active, Mask lanes);
  // Reports that the current instruction lets an undefined value do something, such as "decides a branch".
  static void report(Warp& warp, const Instruction* origin, const std::string& effect);

 private:
  u32 slots_;
  std::vector<Mark> marks_;
};

}  // namespace sim
