// Hopper's warpgroup matrix multiply (PTX ISA 9.7.15). Each warp computes its own 16 rows.
// A warp's wait covers those rows only: the other three warps may still be reading shared memory.
#include "sim/exec/decoder.h"
#include "sim/units/shared_operand.h"
#include "sim/units/tensor_core.h"

namespace sim {
namespace {

constexpr int kMaxColumns = 256, kMaxDepth = 256;

class Wgmma;

struct Multiplication {
  Multiplication() {}  // `a_words` needs no zeros.
  const Wgmma* instruction;
  u32 tick;
  u32 issued = 0;  // The warp's own tick at the time.
  RegistersInFlight::Result result;
  // Accumulator words that an earlier multiplication is yet to deliver.
  std::vector<std::pair<u32, RegistersInFlight::Promise>> chained;
  // Mostly it adds to the very registers that an earlier one is to deliver. Nothing else can then see that result, so
  // it is passed on without a copy, and f32 sums stay in the order in which they are computed.
  Multiplication* successor = nullptr;
  bool starts_as_sums = false;
  SharedOperand a, b;
  std::array<u32, 4 * kLanes> a_words;
  UndefinedLines undefined;
};

struct Multiplications {
  GroupQueue queue{"Commit the wgmma and wait for it before the buffer is released or reused.", true};
  std::deque<Multiplication> pending;
  std::vector<RegistersInFlight::Result> spare;  // Finished ones, whose memory is used again.
  bool fenced = false;  // Since the last commit.
  std::map<u32, std::vector<u32>> last_results;  // By the first register of each accumulator.
  u32 last_issue_computed = 0;
};

// The four warps of a group multiply by the same B. This holds it for as long as shared memory cannot change.
struct Workspace {
  Workspace() {}  // The arrays need no zeros.
  alignas(64) float a[kMaxDepth * kTileRows], b[kMaxColumns * kMaxDepth], sums[kMaxColumns * kTileRows];
  const Footprint* b_source = nullptr;
  Type b_type = Type::b8;
  UndefinedLines b_undefined;
  bool b_is_moderate = false;

  static Workspace& fresh() {
    thread_local std::unique_ptr<Workspace> own = std::make_unique<Workspace>();
    own->b_source = nullptr;
    return *own;
  }
};

class Wgmma {
 public:
  explicit Wgmma(Decoder& d) {
    d.converge();
    auto [m, n, k] = d.shape();
    type_ = d.type({Type::f16, Type::f32, Type::s32});
    auto input = [&] {
      return d.type({Type::f16, Type::bf16, Type::tf32, Type::e4m3, Type::e5m2, Type::s8, Type::u8, Type::b1});
    };
    a_type_ = input(), b_type_ = input();
    columns_ = n, depth_ = k, saturate_ = d.flag("satfinite");
    if (a_type_ == Type::b1) d.required_choice({"and"}), d.required_choice({"popc"});
    d.require(m == 64 && n >= 8 && n <= kMaxColumns && n % 8 == 0 && k * bits_of(a_type_) == 256 &&
                  k * bits_of(b_type_) == 256 && is_real(type_) == is_real(a_type_) &&
                  is_real(type_) == is_real(b_type_),
              "this shape does not go with these types");
    accumulator_ = d.dests(0, Type::b32, type_ == Type::f16 ? n / 4 : n / 2);
    if (d.term(1).kind == ptx::Term::Kind::vector) a_registers_ = d.sources(1, Type::b32, 4);
    else a_descriptor_ = d.steering(1, Type::b64);
    b_descriptor_ = d.steering(2, Type::b64);
    accumulates_ = d.steering(3, Type::pred);
    if (is_real(type_)) negated_ = (d.immediate(4) < 0) != (d.immediate(5) < 0);
    if (bits_of(a_type_) == 16) {
      a_transposed_ = a_descriptor_ && d.immediate(6);
      b_transposed_ = d.immediate(a_descriptor_ ? 7 : 6);
    }
    d.instruction.flow = Flow::manual;
    d.instruction.asynchronous_registers = true;
  }

  void operator()(Warp& warp, Mask lanes) const {
    if (lanes != kAllLanes || warp.cluster.grid.shape.block.count() < (warp.index / 4 + 1) * 128)
      warp.fault(Kind::barrier_misuse,
                 cat("all 128 threads of a warpgroup must execute ", warp.opcode(), " together."));
    Multiplications& unit = warp.unit<Multiplications>();
    Multiplication& work = unit.pending.emplace_back();
    if (!unit.spare.empty()) work.result = std::move(unit.spare.back()), unit.spare.pop_back();
    if (a_descriptor_)
      work.a = {warp, warp.get(a_descriptor_, 0), {a_type_}, int(warp.index % 4 * kTileRows), kTileRows, a_transposed_};
    work.b = {warp, warp.get(b_descriptor_, 0), {b_type_}, 0, columns_, b_transposed_};
    Access access{Access::read, Scope::none, Proxy::async, &unit.queue.timeline, unit.queue.next_tick()};
    for (const SharedOperand* operand : {&work.a, &work.b}) operand->announce(warp, lanes, access, warp.block.shared);
    capture_registers(warp, unit, work);
    warp.in_flight.promise(warp, work.result, accumulator_, a_registers_);
    work.instruction = this, work.tick = access.tick;
    if (warp.observer) check_fence(warp, unit, work), work.issued = warp.clock.tick(), warp.clock.advance();
    unit.queue.push(warp, lanes, [&warp, &unit](Mask) {
      Multiplication& oldest = unit.pending.front();
      oldest.instruction->compute(warp, unit, oldest, Workspace::fresh());
      warp.in_flight.deliver(warp, oldest.result);
      if (warp.observer && !oldest.successor)
        unit.last_results[oldest.instruction->accumulator_[0].slot].swap(oldest.result.words);
      oldest.result.computed = false, oldest.result.holders.clear(), oldest.result.inputs.clear();
      unit.spare.push_back(std::move(oldest.result));
      unit.pending.pop_front();
    });
  }

  // Computes the result, and hands it to later multiplications that accumulate onto it.
  void compute(Warp& warp, Multiplications& unit, Multiplication& work, Workspace& workspace) const {
    if (std::exchange(work.result.computed, true)) return;
    multiply(warp, work, workspace);
    if (work.successor) {
      work.successor->result.words.swap(work.result.words);
      work.successor->result.undefined.swap(work.result.undefined);
    }
    for (Multiplication& later : unit.pending) take_computed(later);
  }

 private:
  static void take_computed(Multiplication& work) {
    std::erase_if(work.chained, [&](const auto& link) {
      auto [index, promise] = link;
      if (!promise.result->computed) return false;
      std::copy_n(&promise.result->words[promise.index * kLanes], kLanes, &work.result.words[index * kLanes]);
      work.result.undefined[index] = promise.result->undefined[promise.index];
      return true;
    });
  }

  void check_fence(Warp& warp, const Multiplications& unit, const Multiplication& work) const {
    if (unit.fenced) return;
    bool rewritten = warp.predicate(accumulates_) && unit.pending.size() == 1 &&
                     std::ranges::none_of(unit.last_results, [&](auto& last) { return last.second == work.result.words; });
    if (!(work.tick == 1 || rewritten || !a_registers_.empty())) return;
    warp.hazard(Kind::missing_fence, nullptr, [&] {
      return cat(warp.opcode(),
                 " uses registers that other instructions have written, and no wgmma.fence comes before it.");
    });
  }

  void capture_registers(Warp& warp, Multiplications& unit, Multiplication& work) const {
    for (size_t i = 0; i < a_registers_.size(); ++i) {
      std::copy_n(warp.words<u32>(a_registers_[i]), kLanes, &work.a_words[i * kLanes]);
      work.undefined.add_a_register(i, warp.undefined.of(a_registers_[i]).touched());
      if (const auto* writer = warp.in_flight.promise_in(a_registers_[i].slot).result;
          writer && !a_registers_[i].constant)
        warp.hazard(Kind::in_flight, writer->instruction, [&] {
          return cat(warp.opcode(), " takes A from registers that ", warp.cite(*writer->instruction),
                     " may still be writing. Wait for it first.");
        });
    }
    work.result.words.resize(accumulator_.size() * kLanes);
    work.result.undefined.resize(accumulator_.size());
    if (!warp.predicate(accumulates_)) {
      std::ranges::fill(work.result.words, 0), std::ranges::fill(work.result.undefined, 0);
      return;
    }
    if (Multiplication* earlier = predecessor(warp, unit)) {
      earlier->successor = &work, earlier->result.holders.clear();
      work.starts_as_sums = type_ == Type::f32;
      return;
    }
    for (u32 i = 0; i < accumulator_.size(); ++i) {
      if (auto promise = warp.in_flight.promise_in(accumulator_[i].slot); promise.result) {
        work.chained.emplace_back(i, promise);
      } else {
        std::copy_n(warp.words<u32>(accumulator_[i]), kLanes, &work.result.words[i * kLanes]);
        work.result.undefined[i] = warp.undefined.of(accumulator_[i]).touched();
      }
    }
    take_computed(work);
  }

  Multiplication* predecessor(Warp& warp, Multiplications& unit) const {
    RegistersInFlight::Result* result = warp.in_flight.promise_in(accumulator_[0].slot).result;
    if (!result || result->computed || result->holders.size() != accumulator_.size()) return nullptr;
    for (u32 i = 0; i < accumulator_.size(); ++i) {
      auto promise = warp.in_flight.promise_in(accumulator_[i].slot);
      if (promise.result != result || promise.index != i) return nullptr;
    }
    auto found = std::ranges::find(unit.pending, result, [](Multiplication& x) { return &x.result; });
    if (found == unit.pending.end() || found->instruction->type_ != type_) return nullptr;
    auto waits_for_it = [&](auto& link) { return link.second.result == result; };
    auto is_chained = [&](Multiplication& x) { return std::ranges::any_of(x.chained, waits_for_it); };
    return std::ranges::any_of(unit.pending, is_chained) ? nullptr : &*found;
  }

  void multiply(Warp& warp, Multiplication& work, Workspace& space) const {
    float *a = space.a, *staging = space.sums;
    if (a_descriptor_) {
      work.a.unpack(warp.block.shared, a_transposed_ ? a : staging, [&](int row) { work.undefined.rows |= 1 << row; });
      for (int row = 0; !a_transposed_ && row < kTileRows; ++row)
        for (int k = 0; k < depth_; ++k) a[k * kTileRows + row] = staging[row * depth_ + k];
    } else {
      unpack_a_fragment(work.a_words.data(), 4, a_type_, a);
    }
    for (int i = 0; negated_ && i < depth_ * kTileRows; ++i) a[i] = -a[i];
    if (space.b_source != work.b.footprint || space.b_type != b_type_) {
      space.b_source = work.b.footprint, space.b_type = b_type_, space.b_undefined = {};
      work.b.unpack(warp.block.shared, space.b, [&](int column) { space.b_undefined.add_column(column); });
      space.b_is_moderate = are_moderate(space.b, columns_ * depth_);
    }
    work.undefined.columns = space.b_undefined.columns;
    u32* words = work.result.words.data();
    float *own = reinterpret_cast<float*>(words), *sums = work.starts_as_sums ? own : space.sums;
    if (!work.starts_as_sums) begin_sums(words, kTileRows, columns_, type_, sums);
    multiply_tile(a, space.b, columns_, depth_, b_transposed_ ? 1 : depth_, b_transposed_ ? columns_ : 1, sums, true,
                  space.b_is_moderate && are_moderate(a, depth_ * kTileRows));
    bool ends_as_sums = work.successor && work.successor->starts_as_sums;
    if (ends_as_sums != work.starts_as_sums) std::copy_n(sums, columns_ * kTileRows, ends_as_sums ? own : space.sums);
    if (!ends_as_sums) finish_sums(space.sums, kTileRows, columns_, type_, saturate_, words);
    bool any_undefined = work.undefined.rows || work.undefined.columns != UndefinedLines{}.columns;
    for (size_t i = 0; any_undefined && i < accumulator_.size(); ++i)
      work.result.undefined[i] |= work.undefined.in_accumulator(i, kTileRows, type_);
  }

  Type type_, a_type_, b_type_;
  int columns_, depth_;
  bool saturate_, negated_ = false, a_transposed_ = false, b_transposed_ = false;
  std::vector<Operand> accumulator_, a_registers_;
  Operand a_descriptor_, b_descriptor_, accumulates_;
};

void require_hopper(Decoder& d) { d.require(d.architecture() == 90, "wgmma needs the target sm_90a"); }

void decode_multiply(Decoder& d) {
  require_hopper(d);
  d.run(Wgmma(d));
}

void decode_fence(Decoder& d) {
  require_hopper(d);
  d.converge();
  d.run([](Warp& warp, Mask) { warp.unit<Multiplications>().fenced = true; });
}

void decode_commit(Decoder& d) {
  require_hopper(d);
  d.converge();
  d.run([](Warp& warp, Mask) {
    Multiplications& unit = warp.unit<Multiplications>();
    unit.queue.commit(kAllLanes);
    unit.fenced = false;
  });
}

std::array<Warp*, 4> warpgroup_of(Warp& warp) {
  auto first = warp.cluster.warps.begin() + (warp.agent - warp.index % 4);
  return {&first[0], &first[1], &first[2], &first[3]};
}

// False while another warp of the group is yet to issue what this one waits for.
bool try_wait(Warp& warp, u64 pending) {
  GroupQueue& queue = warp.unit<Multiplications>().queue;
  u32 tick = queue.last_tick_due(0, pending);
  if (!tick) return true;
  for (Warp* peer : warpgroup_of(warp))
    if (peer->unit<Multiplications>().queue.next_tick() <= tick) return false;
  Workspace& workspace = Workspace::fresh();
  for (size_t position = 0, due = 1; std::exchange(due, 0); ++position)
    for (Warp* peer : warpgroup_of(warp)) {
      Multiplications& unit = peer->unit<Multiplications>();
      if (position >= unit.pending.size() || unit.pending[position].tick > tick) continue;
      Multiplication& work = unit.pending[position];
      work.instruction->compute(*peer, unit, work, workspace), ++due;
      unit.last_issue_computed = std::max(unit.last_issue_computed, work.issued);
    }
  Clock presumed;
  for (Warp* peer : warpgroup_of(warp)) {
    Multiplications& unit = peer->unit<Multiplications>();
    if (!warp.observer) continue;
    // CUTLASS lets one thread release a stage for its whole warpgroup, which the checker notes.
    presumed.learn(warp.observer->agent_of(unit.queue.timeline), kAllLanes, {{kPresumed}, tick});
    presumed.learn(peer->agent, kAllLanes, {{kPresumed}, unit.last_issue_computed});
  }
  if (warp.observer) warp.observer->presume(warp, presumed);
  queue.wait(warp, kAllLanes, pending);
  return true;
}

void decode_wait(Decoder& d) {
  require_hopper(d);
  d.converge();
  d.run([pending = d.immediate(0)](Warp& warp, Mask lanes) {
    if (try_wait(warp, pending)) return;
    warp.suspend(lanes, {[=, &warp] { return try_wait(warp, pending); },
                         [] { return std::string("for the other warps of the warpgroup to issue the same wgmma"); }});
  });
}

const Opcodes kOpcodes = {{"wgmma.mma_async", decode_multiply},
                          {"wgmma.fence", decode_fence},
                          {"wgmma.commit_group", decode_commit},
                          {"wgmma.wait_group", decode_wait}};

}  // namespace
}  // namespace sim
