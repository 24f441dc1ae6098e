// Turns one statement into an instruction. To add instructions, write a file like this one; nothing else changes:
//
//   void decode_twice(Decoder& d) {
//     Type type = d.type();                         // Consumes a qualifier. One left over is an error.
//     Operand out = d.dest(0, type), in = d.source(1, type);
//     d.run([=](Warp& warp, Mask lanes) {
//       for (int lane : Lanes{lanes}) warp.set(out, lane, 2 * warp.get(in, lane));
//     });
//   }
//   const Opcodes kOpcodes = {{"twice", decode_twice}};
#pragma once

#include "sim/exec/cluster.h"
#include "sim/ptx/syntax.h"

namespace sim {

class Decoder;
class Linker;

// A statement goes to the entry whose name is the longest prefix of its opcode, among those that accept it.
struct Opcode {
  std::string_view name;
  void (*decode)(Decoder&);
  bool (*accepts)(const Decoder&) = nullptr;
};

struct Opcodes {
  Opcodes(std::initializer_list<Opcode> opcodes);
};

class Decoder {
 public:
  using Names = std::initializer_list<std::string_view>;

  Decoder(Linker& linker, const ptx::Statement& statement, Instruction& instruction)
      : linker(linker), instruction(instruction), statement_(statement) {}
  void decode();
  [[noreturn]] void fail(const std::string& message) const;
  void require(bool condition, const char* message) const {
    if (!condition) fail(message);
  }

  // Qualifiers. All but `has` and `peek_type` consume what they find.
  std::string_view name() const { return name_; }
  bool has(std::string_view qualifier) const;
  std::optional<Type> peek_type() const;
  bool flag(std::string_view qualifier);
  int choice(Names names);  // The index of the one that is present, or -1.
  int required_choice(Names names);
  void ignore(Names names);
  bool flag_with_prefix(std::string_view prefix);
  Type type();  // The next type.
  Type type(std::initializer_list<Type> allowed);
  Space space();
  int vector_width();
  Ordering ordering(Ordering fallback = {});
  void ignore_cache_hints();
  std::array<int, 3> shape();  // .m16n8k8; k is 0 if absent.

  // Operands. A register may be wider than `type`, and literals take that type.
  size_t operand_count() const { return statement_.operands.size(); }
  const ptx::Term& term(size_t index);
  Operand source(const ptx::Term& term, Type type);
  Operand dest(const ptx::Term& term, Type type);
  Operand source(size_t index, Type type) { return source(term(index), type); }
  Operand dest(size_t index, Type type) { return dest(term(index), type); }
  // The elements of `{a, b}`, or a lone operand. A negative `count` takes any number.
  std::vector<Operand> sources(const ptx::Term& term, Type type, int count);
  std::vector<Operand> sources(size_t index, Type type, int count) { return sources(term(index), type, count); }
  std::vector<Operand> dests(size_t index, Type type, int count);
  std::pair<Operand, Operand> dest_pair(size_t index, Type type);  // d or d|p
  Operand steering(size_t index, Type type);                       // A source that must not be undefined.
  s64 immediate(size_t index);
  Address address(size_t index, Space space);  // [base+offset]
  Address pointer(size_t index, Type type);    // A register or a variable's address, without brackets.
  Operand constant(u64 value, int bits);
  bool is_register(std::string_view name);
  bool is_predicate(std::string_view name);

  // The whole warp, or the lanes in `members`, execute this instruction together.
  void converge(Operand members = {});
  // Blocks of the grid may observe each other through it, or their order shows.
  void communicates();
  int architecture() const;
  u64 used_bytes() const { return statement_.used_bytes; }

  template <class Body>
  void run(Body body) {
    struct Closure final : Action {
      Body body;
      explicit Closure(Body&& body) : body(std::move(body)) {}
      void run(Warp& warp, Mask lanes) const override { body(warp, lanes); }
    };
    set_action(new Closure(std::move(body)));
  }

  Linker& linker;
  Instruction& instruction;

 private:
  void set_action(Action* action);
  const Opcode& find_opcode();
  Operand named_register(const ptx::Term& term, Type type);
  Address named_address(const ptx::Term& term, Space space);

  const ptx::Statement& statement_;
  std::string_view name_;
  std::vector<std::string_view> qualifiers_;
  size_t operands_used_ = 0;
  Operand clock_;  // Set if %clock is one of the sources.
};

// For `Opcode::accepts`.
inline bool on_reals(const Decoder& d) { return d.peek_type() && is_real(*d.peek_type()); }
inline bool on_integers(const Decoder& d) { return !on_reals(d); }

}  // namespace sim
