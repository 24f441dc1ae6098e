// Calls, returns and exits (PTX ISA 9.7.12.5-7).
#include "sim/exec/linker.h"
#include "sim/instructions/system_calls.h"

namespace sim {
namespace {

constexpr size_t kMaxCallDepth = 1024;

// Each routine has one set of registers. A recursive call saves them.
struct Frame {
  const Routine* callee;
  const CallSite* site;
  u32 return_to;
  u64 stack_end;
  std::vector<u64> saved;
};

struct CallStacks {
  std::array<std::vector<Frame>, kLanes> lanes;
};

std::vector<u64> save_registers(const Warp& warp, const Routine& routine, int lane) {
  std::vector<u64> saved;
  for (Operand reg : routine.registers) {
    saved.push_back(reg.bits == 1 ? has_lane(warp.predicate(reg), lane) : warp.get(reg, lane));
    if (reg.bits == 128) saved.push_back(warp.get(reg.half(1), lane));
  }
  return saved;
}

void restore_registers(Warp& warp, const Routine& routine, int lane, const u64* saved) {
  for (Operand reg : routine.registers) {
    if (reg.bits == 1) warp.set_predicate(reg, lane_bit(lane), -Mask(*saved++));
    else warp.set(reg, lane, *saved++);
    if (reg.bits == 128) warp.set(reg.half(1), lane, *saved++);
  }
}

bool same_sizes(const std::vector<Parameter>& given, const std::vector<Parameter>& declared) {
  return std::ranges::equal(
      given, declared, [](const Parameter& a, const Parameter& b) { return a.reg || b.reg || a.bytes == b.bytes; });
}

void enter(Warp& warp, int lane, const CallSite& site, const Routine& callee) {
  if (!same_sizes(site.arguments, callee.parameters) || !same_sizes(site.results, callee.results))
    warp.fault(Kind::invalid_operand, cat("this call does not match the parameters of `", callee.name, "`."));
  std::vector<Frame>& frames = warp.attachments.get<CallStacks>().lanes[lane];
  u64 base = round_up(frames.empty() ? warp.program.kernel().frame_bytes : frames.back().stack_end, 128);
  u64 end = base + callee.frame_bytes;
  if (end > kMaxStackBytes || frames.size() == kMaxCallDepth)
    warp.fault(Kind::out_of_bounds,
               cat("calling `", callee.name, "` overflows the stack of ", warp.name(lane_bit(lane)), ", which holds ",
                   kMaxCallDepth, " calls and ", kMaxStackBytes, " bytes."));
  bool recursive = std::ranges::count(frames, &callee, &Frame::callee);
  std::vector<Argument> arguments = read_arguments(warp, lane, site.caller->frame, site.arguments);
  frames.push_back({&callee, &site, warp.instruction->index + 1, end,
                    recursive ? save_registers(warp, callee, lane) : std::vector<u64>()});
  Memory& stack = warp.stack(lane);
  stack.allocate(std::max(stack.size, end), warp.observer);
  warp.set(callee.frame, lane, base);
  write_arguments(warp, lane, callee.frame, callee.parameters, arguments);
  warp.jump(lane_bit(lane), callee.entry);
}

std::vector<Parameter> decode_parameters(Decoder& d, const ptx::Term& list, bool results) {
  std::vector<Parameter> parameters;
  for (const ptx::Term& term : list.items) {
    if (std::optional<Parameter> variable = d.linker.find_call_parameter(term.name)) {
      parameters.push_back(*variable);
      continue;
    }
    Type type = term.kind == ptx::Term::Kind::name  ? Type::b8
                : term.kind == ptx::Term::Kind::f32 ? Type::b32
                                                    : Type::b64;
    Operand reg = results ? d.dest(term, type) : d.source(term, type);
    parameters.push_back({"", reg, 0, u32(reg.bits / 8)});
  }
  return parameters;
}

void decode_call(Decoder& d) {
  d.flag("uni");
  auto is_list = [&](size_t i) { return i < d.operand_count() && d.term(i).kind == ptx::Term::Kind::list; };
  size_t target = is_list(0);
  CallSite site{&d.linker.routine(), {}, {}};
  if (target) site.results = decode_parameters(d, d.term(0), true);
  if (is_list(target + 1)) site.arguments = decode_parameters(d, d.term(target + 1), false);
  d.term(d.operand_count() - 1);  // An indirect call ends with a prototype.
  d.instruction.flow = Flow::manual;
  const ptx::Function* function = d.linker.find_function(d.term(target).name);
  if (function && !function->has_body) return decode_system_call(d, function->name, site);
  Address address = d.pointer(target, Type::u64);
  d.instruction.ends_block = true;
  d.run([=](Warp& warp, Mask lanes) {
    for (int lane : Lanes{lanes}) {
      u64 index = warp.address_of(address, lane) - window_base(kCodeWindow);
      if (index == 0 || index >= warp.program.routines.size())
        warp.fault(Kind::out_of_bounds, cat(warp.name(lane_bit(lane)), " calls an address that is not a function."));
      enter(warp, lane, site, warp.program.routines[index]);
    }
  });
}

void decode_exit(Decoder& d) {
  d.instruction.falls_through = false;
  d.run([](Warp& warp, Mask lanes) { warp.exit(lanes); });
}

void decode_return(Decoder& d) {
  d.flag("uni");
  if (d.linker.routine().entry == 0) return decode_exit(d);
  d.instruction.falls_through = false;
  d.run([](Warp& warp, Mask lanes) {
    for (int lane : Lanes{lanes}) {
      std::vector<Frame>& frames = warp.attachments.get<CallStacks>().lanes[lane];
      const Frame& frame = frames.back();
      std::vector<Argument> results = read_arguments(warp, lane, frame.callee->frame, frame.callee->results);
      if (!frame.saved.empty()) restore_registers(warp, *frame.callee, lane, frame.saved.data());
      write_arguments(warp, lane, frame.site->caller->frame, frame.site->results, results);
      warp.jump(lane_bit(lane), frame.return_to);
      frames.pop_back();
    }
  });
}

const Opcodes kOpcodes = {{"call", decode_call}, {"ret", decode_return}, {"exit", decode_exit}};

}  // namespace
}  // namespace sim
