#include "sim/exec/decoder.h"

#include <cstdio>

#include "sim/exec/linker.h"

namespace sim {
namespace {

using TermKind = ptx::Term::Kind;
constexpr size_t kMaxOpcodeLength = 256;

std::multimap<std::string_view, Opcode>& opcode_table() {
  static std::multimap<std::string_view, Opcode> table;
  return table;
}

std::span<const ptx::Term> elements_of(const ptx::Term& term) {
  return term.kind == TermKind::vector ? std::span(term.items) : std::span(&term, 1);
}

}  // namespace

Opcodes::Opcodes(std::initializer_list<Opcode> opcodes) {
  for (const Opcode& opcode : opcodes) opcode_table().emplace(opcode.name, opcode);
}

void Decoder::fail(const std::string& message) const {
  std::string source = statement_.location < 0 ? "" : cat(" (from ", linker.program().where(instruction), ")");
  malformed(statement_.line, cat("`", statement_.opcode.substr(0, kMaxOpcodeLength), "`", source, ": ", message));
}

const Opcode& Decoder::find_opcode() {
  require(statement_.opcode.size() <= kMaxOpcodeLength, "this opcode is too long");
  for (name_ = statement_.opcode;;) {
    for (auto [entry, end] = opcode_table().equal_range(name_); entry != end; ++entry)
      if (!entry->second.accepts || entry->second.accepts(*this)) return entry->second;
    size_t dot = name_.rfind('.');
    require(dot != name_.npos, "the simulator does not know this instruction");
    qualifiers_.insert(qualifiers_.begin(), name_.substr(dot + 1));
    name_ = name_.substr(0, dot);
  }
}

void Decoder::decode() {
  instruction.opcode = statement_.opcode;
  instruction.ptx_line = statement_.line;
  instruction.location = statement_.location;
  if (statement_.guard) instruction.guard = named_register(*statement_.guard, Type::pred);
  find_opcode().decode(*this);
  if (!qualifiers_.empty()) fail(cat("the simulator does not know the qualifier `.", qualifiers_[0], "` here"));
  if (operands_used_ < operand_count()) fail(cat("expected ", operands_used_, " operands, found ", operand_count()));
}

void Decoder::set_action(Action* action) {
  instruction.action.reset(action);
  if (!clock_) return;
  run([clock = std::exchange(clock_, {}), inner = std::move(instruction.action)](Warp& warp, Mask lanes) {
    for (int lane : Lanes{lanes}) warp.set(clock, lane, warp.now());
    inner->run(warp, lanes);
  });
}

bool Decoder::has(std::string_view qualifier) const { return std::ranges::count(qualifiers_, qualifier); }

bool Decoder::flag(std::string_view qualifier) {
  auto found = std::ranges::find(qualifiers_, qualifier);
  if (found == qualifiers_.end()) return false;
  qualifiers_.erase(found);
  return true;
}

int Decoder::choice(Names names) {
  for (std::string_view qualifier : qualifiers_)
    if (auto found = std::ranges::find(names, qualifier); found != names.end())
      return flag(qualifier), found - names.begin();
  return -1;
}

int Decoder::required_choice(Names names) {
  if (int index = choice(names); index >= 0) return index;
  std::string list;
  for (std::string_view name : names) list += cat(" .", name);
  fail(cat("expected one of", list));
}

void Decoder::ignore(Names names) {
  for (std::string_view name : names) flag(name);
}

bool Decoder::flag_with_prefix(std::string_view prefix) {
  for (std::string_view qualifier : qualifiers_)
    if (qualifier.starts_with(prefix)) return flag(qualifier);
  return false;
}

std::optional<Type> Decoder::peek_type() const {
  for (std::string_view qualifier : qualifiers_)
    if (std::optional<Type> type = type_named(qualifier)) return type;
  return std::nullopt;
}

Type Decoder::type() {
  std::optional<Type> type = peek_type();
  require(type.has_value(), "a type is missing, or the simulator does not know it");
  flag(info(*type).name);
  return *type;
}

Type Decoder::type(std::initializer_list<Type> allowed) {
  Type found = type();
  if (!std::ranges::count(allowed, found)) fail(cat("the type .", info(found).name, " is not allowed here"));
  return found;
}

Space Decoder::space() {
  constexpr Space kSpaces[] = {Space::generic, Space::global,   Space::shared, Space::shared, Space::shared_cluster,
                               Space::local,   Space::constant, Space::param,  Space::param,  Space::param};
  return kSpaces[1 + choice({"global", "shared", "shared::cta", "shared::cluster", "local", "const", "param",
                             "param::entry", "param::func"})];
}

int Decoder::vector_width() { return 1 << (1 + choice({"v2", "v4", "v8"})); }

Ordering Decoder::ordering(Ordering fallback) {
  enum { kRelaxed, kAcquire, kRelease, kBoth, kSequential, kVolatile };
  int semantics = choice({"relaxed", "acquire", "release", "acq_rel", "sc", "volatile"});
  int scope = choice({"cta", "cluster", "gpu", "sys"});
  ignore({"weak", "mmio"});
  Ordering ordering = fallback;
  if (semantics >= 0) {
    bool both = semantics == kBoth || semantics == kSequential;
    ordering = {both || semantics == kAcquire, both || semantics == kRelease,
                fallback.scope == Scope::none ? Scope::gpu : fallback.scope};
  }
  if (scope >= 0) ordering.scope = scope == 0 ? Scope::block : scope == 1 ? Scope::cluster : Scope::gpu;
  return ordering;
}

void Decoder::ignore_cache_hints() {
  if (flag("L2::cache_hint")) {
    require(operand_count() > 0, "the cache policy is missing");
    source(operand_count() - 1, Type::b64);
  }
  ignore({"ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc"});
  while (flag_with_prefix("L1::") || flag_with_prefix("L2::")) continue;
}

std::array<int, 3> Decoder::shape() {
  for (std::string_view qualifier : qualifiers_) {
    std::array<int, 3> extents{};
    if (std::sscanf(std::string(qualifier).c_str(), "m%3dn%3dk%3d", &extents[0], &extents[1], &extents[2]) >= 2)
      return flag(qualifier), extents;
  }
  fail("the matrix shape is missing");
}

const ptx::Term& Decoder::term(size_t index) {
  if (index >= operand_count()) fail(cat("expected at least ", index + 1, " operands, found ", operand_count()));
  operands_used_ = std::max(operands_used_, index + 1);
  return statement_.operands[index];
}

Operand Decoder::named_register(const ptx::Term& term, Type type) {
  if (term.kind == TermKind::vector && term.items.size() == 1) return named_register(term.items[0], type);
  require(term.kind == TermKind::name && term.value == 0, "expected a register");
  std::optional<Operand> reg = linker.find_register(term.name);
  if (!reg) fail(cat("`", term.name, "` is not a declared register"));
  if ((reg->bits == 1) != (type == Type::pred) || reg->bits < bits_of(type) ||
      (reg->bits == 128) != (type == Type::b128))
    fail(cat("`", term.name, "` cannot hold a .", info(type).name, " value"));
  require(!term.negated || type == Type::pred, "only a predicate can be negated");
  reg->negated = term.negated;
  return *reg;
}

Operand Decoder::constant(u64 value, int bits) { return linker.constant(value, bits); }

bool Decoder::is_register(std::string_view name) { return linker.find_register(name).has_value(); }
bool Decoder::is_predicate(std::string_view name) { return linker.find_register(name).value_or(Operand{}).bits == 1; }

Operand Decoder::source(const ptx::Term& term, Type type) {
  if (term.kind == TermKind::vector && term.items.size() == 1) return source(term.items[0], type);
  if (term.kind == TermKind::integer || term.kind == TermKind::f32 || term.kind == TermKind::f64) {
    require(type != Type::b128, "a 128-bit operand must be a register");
    return constant(literal_bits(term, type), bits_of(type));
  }
  // The ISA reads the clock only with `mov`, but Mosaic GPU's profiler stores it directly.
  if (term.kind == TermKind::name && term.name == "%clock" && bits_of(type) == 32)
    return clock_ = linker.special_register("%clock", [](const Warp&, int) { return u64{0}; }, 32);
  Operand reg = named_register(term, type);
  instruction.reads.push_back(reg.slot);
  return reg;
}

Operand Decoder::dest(const ptx::Term& term, Type type) {
  if (term.kind == TermKind::name && term.name == "_") return {0, u8(bits_of(type))};
  Operand reg = named_register(term, type);
  instruction.writes.push_back(reg.slot);
  return reg;
}

std::vector<Operand> Decoder::sources(const ptx::Term& term, Type type, int count) {
  std::vector<Operand> operands;
  for (const ptx::Term& element : elements_of(term)) operands.push_back(source(element, type));
  if (count >= 0 && operands.size() != size_t(count)) fail(cat("expected ", count, " values, found ", operands.size()));
  return operands;
}

std::vector<Operand> Decoder::dests(size_t index, Type type, int count) {
  std::vector<Operand> operands;
  for (const ptx::Term& element : elements_of(term(index))) operands.push_back(dest(element, type));
  if (count >= 0 && operands.size() != size_t(count))
    fail(cat("expected ", count, " results, found ", operands.size()));
  return operands;
}

std::pair<Operand, Operand> Decoder::dest_pair(size_t index, Type type) {
  const ptx::Term& both = term(index);
  if (both.kind != TermKind::pair) return {dest(both, type), {}};
  return {dest(both.items[0], type), dest(both.items[1], Type::pred)};
}

Operand Decoder::steering(size_t index, Type type) {
  Operand operand = source(index, type);
  if (!operand.constant) instruction.steering.push_back(operand.slot);
  return operand;
}

s64 Decoder::immediate(size_t index) {
  if (term(index).kind != TermKind::integer) fail(cat("operand ", index + 1, " must be an integer constant"));
  return term(index).value;
}

Address Decoder::named_address(const ptx::Term& term, Space space) {
  if (term.name.empty()) return {constant(0, 64), term.value, space};
  if (std::optional<Operand> reg = linker.find_register(term.name)) {
    require(reg->bits == 32 || reg->bits == 64, "an address register has 32 or 64 bits");
    instruction.reads.push_back(reg->slot);
    return {*reg, term.value, space};
  }
  std::optional<Address> variable = linker.find_variable(term.name);
  if (!variable) fail(cat("`", term.name, "` is not declared"));
  variable->offset += term.value;
  return *variable;
}

Address Decoder::address(size_t index, Space space) {
  if (term(index).kind != TermKind::address) fail(cat("operand ", index + 1, " must be an address in brackets"));
  Address address = named_address(term(index), space);
  if (!address.base.constant) instruction.steering.push_back(address.base.slot);
  return address;
}

Address Decoder::pointer(size_t index, Type type) {
  if (term(index).kind == TermKind::name) return named_address(term(index), Space::generic);
  return {source(index, type)};
}

void Decoder::converge(Operand members) {
  instruction.rendezvous = kFirstUniqueRendezvous + instruction.index;
  instruction.members = members;
  ignore({"sync", "aligned"});
}

void Decoder::communicates() { linker.program().communicates = true; }
int Decoder::architecture() const { return linker.program().architecture; }

}  // namespace sim
