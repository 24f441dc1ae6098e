// Moves between registers, and arithmetic on addresses (PTX ISA 9.7.9.3-4, 9.7.9.19-20 and 9.7.9.23-24).
#include "sim/instructions/lanewise.h"

namespace sim {
namespace {

using TermKind = ptx::Term::Kind;

bool is_vector(const ptx::Term& term) { return term.kind == TermKind::vector && term.items.size() > 1; }

Type part_type(Decoder& d, Type whole, size_t count) {
  std::optional<Type> part = type_named(cat("b", bits_of(whole) / count));
  d.require((count == 2 || count == 4) && part && bits_of(*part) >= 8, "these parts do not make up the type");
  return *part;
}

// The register, or half of one, that holds the bits from `first` on.
Operand holder_of(Operand whole, int first) { return whole.bits == 128 ? whole.half(first / 64) : whole; }

void decode_pack(Decoder& d, Type type) {
  Type part = part_type(d, type, d.term(1).items.size());
  Operand out = d.dest(0, type);
  std::vector<Operand> parts = d.sources(1, part, -1);
  d.instruction.flow = Flow::bits;
  d.run([=, bits = bits_of(part)](Warp& warp, Mask lanes) {
    if (parts.size() == 2 && bits == 32 && out.bits == 64 && parts[0].bits == 32 && parts[1].bits == 32) {
      const u32 *low = warp.words<u32>(parts[0]), *high = warp.words<u32>(parts[1]);
      u64 packed[kLanes];
      for (int lane = 0; lane < kLanes; ++lane) packed[lane] = low[lane] | u64{high[lane]} << 32;
      return warp.write(out, lanes, packed);
    }
    for (int lane : Lanes{lanes}) {
      u64 halves[2] = {};
      for (size_t i = 0; i < parts.size(); ++i)
        halves[i * bits / 64] |= (warp.get(parts[i], lane) & low_bits(bits)) << i * bits % 64;
      for (int first = 0; first < out.bits; first += 64) warp.set(holder_of(out, first), lane, halves[first / 64]);
    }
  });
}

void decode_unpack(Decoder& d, Type type) {
  Type part = part_type(d, type, d.term(0).items.size());
  std::vector<Operand> parts = d.dests(0, part, -1);
  Operand in = d.source(1, type);
  d.run([=, bits = bits_of(part)](Warp& warp, Mask lanes) {
    for (size_t i = 0; i < parts.size(); ++i)
      for (int lane : Lanes{lanes})
        warp.set(parts[i], lane, bit_field(warp.get(holder_of(in, i * bits), lane), i * bits % 64, bits));
  });
}

// out = address + shift, cut to the width of `kept`.
void move_address(Decoder& d, Type type, Address address, u64 shift = 0, u64 kept = ~u64{0}) {
  Operand out = d.dest(0, type);
  d.run([=](Warp& warp, Mask lanes) {
    for (int lane : Lanes{lanes}) warp.set(out, lane, (warp.address_of(address, lane) & kept) + shift);
  });
}

bool decode_clock(Decoder& d, Type type) {
  constexpr std::string_view kClocks[] = {"%clock",       "%clock64",        "%clock_hi",
                                          "%globaltimer", "%globaltimer_lo", "%globaltimer_hi"};
  std::string_view name = d.term(1).name;
  if (!std::ranges::count(kClocks, name)) return false;
  d.run([out = d.dest(0, type), shift = name.ends_with("_hi") ? 32 : 0](Warp& warp, Mask lanes) {
    for (int lane : Lanes{lanes}) warp.set(out, lane, warp.now() >> shift);
  });
  return true;
}

void decode_move(Decoder& d) {
  Type type = d.type();
  if (is_vector(d.term(1))) return decode_pack(d, type);
  if (is_vector(d.term(0))) return decode_unpack(d, type);
  if (d.term(1).kind == TermKind::name && bits_of(type) >= 32 && bits_of(type) <= 64) {
    if (decode_clock(d, type)) return;
    if (d.term(1).value || !d.is_register(d.term(1).name)) return move_address(d, type, d.pointer(1, type));
  }
  Operand out = d.dest(0, type), in = d.source(1, type);
  d.instruction.flow = Flow::copy;
  d.run([=](Warp& warp, Mask lanes) {
    if (in.bits == 1) warp.set_predicate(out, lanes, warp.predicate(in));
    else if (in.bits <= 32) warp.write(out, lanes, warp.words<u32>(in));
    else
      for (int first = 0; first < in.bits; first += 64)
        warp.write(holder_of(out, first), lanes, warp.words<u64>(holder_of(in, first)));
  });
}

u64 window_of(Space space) {
  switch (space) {
    case Space::shared:
    case Space::shared_cluster: return window_base(kSharedWindow);
    case Space::local: return window_base(kLocalWindow);
    case Space::param: return window_base(kParamWindow);
    case Space::constant: return window_base(kConstantWindow);
    default: return 0;
  }
}

void decode_convert_address(Decoder& d) {
  bool from_generic = d.flag("to");
  Space space = d.space();
  Type type = d.type({Type::u32, Type::u64});
  Address address = d.pointer(1, type);
  u64 window = window_of(address.space == Space::generic ? space : address.space);
  bool narrow = !from_generic && window == window_base(kSharedWindow);
  move_address(d, type, address, from_generic ? -window : window, narrow ? low_bits(32) : ~u64{0});
}

void decode_is_space(Decoder& d) {
  Space space = d.space();
  Operand out = d.dest(0, Type::pred);
  Address address = d.pointer(1, Type::u64);
  d.run([=](Warp& warp, Mask lanes) {
    Mask result = 0;
    for (int lane : Lanes{lanes}) {
      u64 value = warp.address_of(address, lane), window = value >> kWindowBits;
      bool inside = space == Space::global ? window >= kFirstBufferWindow || window == kParamWindow
                                           : window_base(window) == window_of(space);
      result |= Mask(inside && (space != Space::shared || u32(value) >> kRankShift == warp.block.rank)) << lane;
    }
    warp.set_predicate(out, lanes, result);
  });
}

void decode_map_address(Decoder& d) {
  d.space();
  Type type = d.type({Type::u32, Type::u64});
  Operand out = d.dest(0, type), rank = d.source(2, Type::u32);
  Address address = d.pointer(1, type);
  d.run([=](Warp& warp, Mask lanes) {
    constexpr u64 kRankField = u64{0xFF} << kRankShift;
    for (int lane : Lanes{lanes})
      warp.set(out, lane,
               (warp.address_of(address, lane) & ~kRankField) | (warp.get(rank, lane) << kRankShift & kRankField));
  });
}

void decode_rank_of(Decoder& d) {
  d.space();
  Address address = d.pointer(1, d.type({Type::u32, Type::u64}));
  d.run([=, out = d.dest(0, Type::u32)](Warp& warp, Mask lanes) {
    for (int lane : Lanes{lanes}) warp.set(out, lane, u32(warp.address_of(address, lane)) >> kRankShift);
  });
}

const Opcodes kOpcodes = {{"mov", decode_move},
                          {"cvta", decode_convert_address},
                          {"isspacep", decode_is_space},
                          {"mapa", decode_map_address},
                          {"getctarank", decode_rank_of}};

}  // namespace
}  // namespace sim
