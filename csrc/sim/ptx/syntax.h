// A parsed PTX module. Names are not resolved and opcodes are not interpreted here.
#pragma once

#include "sim/ptx/types.h"

namespace sim::ptx {

constexpr size_t kMaxTextBytes = size_t{256} << 20;
constexpr int kMaxNesting = 64;  // Of blocks, operands, initializers and expressions.
constexpr u64 kMaxVariableBytes = u64{1} << 30;

struct Term {
  enum class Kind : u8 {
    name,     // name, name+value, !name
    integer,  // value
    f32,      // value holds the bits
    f64,
    vector,   // {items}
    list,     // (items)
    pair,     // items[0]|items[1]
    address,  // [name+value, items]; the name may be empty
  };
  Kind kind = Kind::integer;
  bool negated = false;
  bool generic = false;  // generic(name), in an initializer
  int byte = -1;         // 0xFF00(name), in an initializer, selects byte 1 of the address
  u64 value = 0;
  std::string_view name;
  std::vector<Term> items;
};

struct Variable {
  std::string_view name;
  int line = 0;
  Space space = Space::reg;
  Type type = Type::b8;
  u64 count = 1;  // Elements; 0 for an array without a size.
  u32 range = 0;  // %r<range>
  u32 align = 0;
  std::vector<Term> initializer;

  u64 bytes() const { return count * bytes_of(type); }
  u32 alignment() const { return align ? align : bytes_of(type); }
};

// A `.loc` directive. `caller` indexes the location that this one was inlined at.
struct Location {
  u32 file = 0, line = 0;
  int caller = -1;
};

struct Statement {
  std::string opcode;
  std::optional<Term> guard;
  std::vector<Term> operands;
  int line = 0, scope = 0, location = -1;
  u64 used_bytes = ~u64{0};  // Of a load that the compiler widened: `.pragma "used_bytes_mask"`.
};

struct Scope {
  int parent = -1;
  std::map<std::string_view, Variable> variables;
  std::map<std::string_view, u32> labels;  // To the index of the next statement.
  std::map<std::string_view, std::vector<std::string_view>> branch_tables;
};

struct Function {
  std::string_view name;
  int line = 0;
  bool is_entry = false, has_body = false;
  std::vector<std::string_view> results, parameters;        // Declared in scope 0.
  std::map<std::string_view, std::vector<u64>> directives;  // .reqntid, .maxnreg, ...
  std::deque<Scope> scopes;
  std::vector<Statement> body;
};

// Its names point into the text that it was parsed from.
struct Module {
  int architecture = 0;  // 90 for sm_90a
  std::map<u32, std::string> files;
  std::vector<Location> locations;
  std::deque<Variable> variables;
  std::map<std::string_view, Function> functions;
};

// Throws InputError, with the line, on malformed text.
Module parse(std::string_view text);

}  // namespace sim::ptx
