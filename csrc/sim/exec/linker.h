// Gives names their places: register slots, constants, variables' addresses and called functions.
#pragma once

#include "sim/exec/program.h"
#include "sim/ptx/syntax.h"

namespace sim {

constexpr u32 kMaxSlots = 1 << 21;
constexpr u32 kMaxStackBytes = 512 << 10;  // Per thread, as on hardware.

class Linker {
 public:
  Linker(const ptx::Module& module, Program& program) : module_(module), program_(program) {}
  void link(const ptx::Function& kernel);

  Program& program() { return program_; }
  Routine& routine() { return *routine_; }
  Operand constant(u64 value, int bits);

  // Look-ups from the statement being decoded.
  std::optional<Operand> find_register(std::string_view name);
  std::optional<Address> find_variable(std::string_view name);
  std::optional<Parameter> find_call_parameter(std::string_view name);
  std::optional<u32> find_label(std::string_view name) const;
  const std::vector<std::string_view>* find_branch_table(std::string_view name) const;
  const ptx::Function* find_function(std::string_view name) const;
  // The index of the function's routine, which is decoded in turn.
  u32 routine_index(const ptx::Function& function);
  Operand special_register(std::string_view name, u64 (*value)(const Warp&, int), int bits);

 private:
  [[noreturn]] void fail(const std::string& message) const { malformed(line_, message); }
  // The entry of one of a scope's tables, from the innermost scope that has it.
  template <class T>
  const T* find_in_scopes(std::map<std::string_view, T> ptx::Scope::* table, std::string_view name) const;
  const ptx::Variable* lookup(std::string_view name) const;
  Operand new_register(int bits);
  Operand register_of(const ptx::Variable& variable, u32 index);
  Address place(const ptx::Variable& variable);
  u64 reserve(u32& used, const ptx::Variable& variable, u64 limit, std::string_view what) const;
  std::vector<u8> initial_bytes(const ptx::Variable& variable);
  u64 initial_value(const ptx::Term& term, Type type);
  Parameter parameter_of(const ptx::Variable& variable);
  void decode_routine(u32 index);

  const ptx::Module& module_;
  Program& program_;
  std::vector<const ptx::Function*> functions_;
  const ptx::Function* function_ = nullptr;
  Routine* routine_ = nullptr;
  int scope_ = -1, line_ = 0;
  std::map<std::string_view, const ptx::Variable*> module_variables_;
  std::map<std::pair<const ptx::Variable*, u32>, Operand> registers_;
  std::map<std::string_view, Operand> specials_;
  std::map<std::pair<u64, bool>, u32> constants_;
  std::map<const ptx::Variable*, Address> addresses_;
  std::vector<const ptx::Variable*> uninitialized_;
  u32 static_shared_end_ = kSharedStart, dynamic_shared_align_ = 16, constant_bytes_ = 0;
  u64 global_bytes_ = 0;
};

// The bits of a literal as a value of `type`.
u64 literal_bits(const ptx::Term& term, Type type);

struct SpecialRegisterInfo {
  int bits;
  u64 (*value)(const Warp&, int lane);
};
std::optional<SpecialRegisterInfo> find_special_register(std::string_view name);

}  // namespace sim
