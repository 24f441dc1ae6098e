// Bulk copies and reductions, plain and tensor (PTX ISA 9.7.9.25.4 and 9.7.9.25.5).
#include "sim/instructions/reals.h"
#include "sim/instructions/reduction.h"
#include "sim/units/mbarrier.h"
#include "sim/units/tensor_box.h"

namespace sim {
namespace {

// Stores finish in two steps that can be waited for apart: reading shared memory, and writing global memory.
struct StoreReads {
  GroupQueue queue{"Commit the store and wait for it with cp.async.bulk.wait_group first."};
};
struct StoreWrites {
  GroupQueue queue{"Commit the store and wait for it with cp.async.bulk.wait_group, without .read, first."};
};

// A contiguous part of a copy. The local side is shared memory; the far side has no memory if it is out of bounds.
struct Stretch {
  u32 local, bytes;
  Place far;
};

struct Transfer {
  std::vector<Stretch> stretches;
  u32 extent = 0, data_bytes = 0;
  u32 swizzle = 0, atom = 16;
  Type type = Type::b8;
  u64 fill = 0;
  bool rounds_to_tf32 = false;
  Place map = {};

  // Calls f(place in shared memory, offset in the stretch, bytes) for each part that is contiguous after swizzling.
  template <class F>
  void for_parts(Place base, const Stretch& stretch, F f) const {
    for (u32 done = 0, bytes; done < stretch.bytes; done += bytes) {
      u64 offset = base.offset + stretch.local + done;
      bytes = swizzle ? std::min<u32>(stretch.bytes - done, 16 - offset % 16) : stretch.bytes;
      f(Place{base.memory, swizzled(offset, swizzle, atom)}, done, bytes);
    }
  }

  void announce(Warp& warp, int lane, Place base, const Access& local, const Access& far) const {
    if (!warp.observer) return;
    if (map.memory) warp.observer->use_map(warp, lane, map, local);
    Footprint footprint;
    for (const Stretch& stretch : stretches) {
      if (stretch.far.memory) warp.observe(lane_bit(lane), far, stretch.far, stretch.bytes);
      if (!stretch.far.memory && local.kind == Access::read) continue;
      for_parts(base, stretch, [&](Place place, u32, u32 bytes) {
        if ((place.offset | bytes) % Footprint::kCellBytes) return warp.observe(lane_bit(lane), local, place, bytes);
        for (u32 done = 0; done < bytes; done += Footprint::kCellBytes) footprint.add(place.offset + done);
      });
    }
    warp.observer->sweep(warp, lane_bit(lane), local, *base.memory, footprint);
  }

  // Nearly every stretch is whole pieces of 16 bytes, of an input. Each of those is one vector move.
  bool load_whole_pieces(Place base, const Stretch& stretch) const {
    u64 first = base.offset + stretch.local;
    const Memory* source = stretch.far.memory;
    if (!source || !source->undefined.empty() || rounds_to_tf32 || (first | stretch.bytes) % 16) return false;
    u8 *to = base.memory->data, *marks = base.memory->undefined.empty() ? nullptr : base.memory->undefined.data();
    const u8* from = stretch.far.data();
    u64 swizzled_bits = swizzle > atom ? swizzle - atom : 0, shift = 7 - std::countr_zero(atom);
    for (u64 at = first, end = first + stretch.bytes; at < end; at += 16, from += 16) {
      u64 offset = at ^ (at >> shift & swizzled_bits);
      std::memcpy(to + offset, from, 16);
      if (marks) std::memset(marks + offset, 0, 16);
    }
    return true;
  }

  void load(Place base) const {
    for (const Stretch& stretch : stretches)
      if (stretch.far.memory) __builtin_prefetch(stretch.far.data()), __builtin_prefetch(stretch.far.data() + 64);
    for (const Stretch& stretch : stretches) {
      if (load_whole_pieces(base, stretch)) continue;
      for_parts(base, stretch, [&](Place place, u32 done, u32 bytes) {
        if (stretch.far.memory) copy_bytes(place, stretch.far + done, bytes);
        else place.set_undefined(bytes, false);
        for (u32 i = 0; !stretch.far.memory && i < bytes; ++i) place.data()[i] = fill >> (place.offset + i) % 8 * 8;
        for (u32 i = 0; stretch.far.memory && rounds_to_tf32 && i + 4 <= bytes; i += 4) {
          u32& word = *reinterpret_cast<u32*>(place.data() + i);
          word = real_bits(real_value(word, Type::f32), Type::tf32);
        }
      });
    }
  }
};

class BulkCopy {
 public:
  explicit BulkCopy(Decoder& d) : tensor_(d.name().ends_with("tensor")) {
    Space to = d.space(), from = d.space();
    signals_ = d.required_choice({"bulk_group", "mbarrier::complete_tx::bytes"});
    loads_ = from == Space::global;
    d.require(to != Space::generic && from != Space::generic && signals_ == (to != Space::global),
              "these state spaces do not go together");
    local_ = d.address(!loads_, loads_ ? to : from);
    far_ = d.address(loads_, tensor_ ? Space::generic : loads_ ? from : to);
    if (d.name().starts_with("cp.reduce")) op_ = Reduction::decode_op(d), d.communicates();
    size_t next = 2;
    if (tensor_) decode_coordinates(d);
    else size_ = d.steering(next++, Type::u32);
    if (!tensor_ && op_ != Reduction::exchange) type_ = d.type();
    paired_ = d.choice({"cta_group::1", "cta_group::2"}) == 1;
    // A pair's barrier may be in the other block, wherever the data goes.
    if (signals_) barrier_ = d.address(next++, paired_ ? Space::shared_cluster : to);
    if (mode_ == BoxMode::im2col && loads_) offsets_ = d.sources(next++, Type::u16, rank_ - 2);
    if (d.flag("multicast::cluster")) multicast_ = d.steering(next++, Type::u16);
    d.ignore_cache_hints();
  }

  void operator()(Warp& warp, Mask lanes) const {
    for (int lane : Lanes{lanes}) {
      auto transfer = std::make_shared<Transfer>(tensor_ ? plan_tensor(warp, lane) : plan_plain(warp, lane));
      Place base = warp.resolve(local_, lane, transfer->extent, tensor_ ? 128 : 16, loads_);
      if (loads_) issue_load(warp, lane, transfer, base);
      else if (signals_) issue_to_peer(warp, lane, transfer, base);
      else issue_store(warp, lane, transfer, base);
    }
  }

 private:
  void decode_coordinates(Decoder& d) {
    rank_ = 1 + d.required_choice({"1d", "2d", "3d", "4d", "5d"});
    int mode = d.choice({"tile", "tile::gather4", "tile::scatter4", "im2col", "im2col_no_offs"});
    mode_ = mode < 1 ? BoxMode::tile : mode < 3 ? BoxMode::four_rows : BoxMode::im2col;
    d.require(mode_ == BoxMode::tile || (mode_ == BoxMode::im2col ? rank_ >= 3 : rank_ == 2),
              "this mode does not take this rank");
    const ptx::Term& tensor = d.term(loads_);
    d.require(tensor.items.size() == 1, "a tensor is written [map, {coordinates}]");
    coordinates_ = d.sources(tensor.items[0], Type::s32, mode_ == BoxMode::four_rows ? 5 : rank_);
    for (Operand coordinate : coordinates_)
      if (!coordinate.constant) d.instruction.steering.push_back(coordinate.slot);
  }

  Transfer plan_plain(Warp& warp, int lane) const {
    u32 bytes = warp.get(size_, lane);
    if (bytes % 16)
      warp.fault(Kind::misaligned, cat(warp.opcode(), " copies ", bytes, " bytes, which is not a multiple of 16."));
    if (!bytes) return {};  // Mosaic GPU clips a copy at the array's end, and may leave its address past that.
    return {.stretches = {{0, bytes, warp.resolve(far_, lane, bytes, 16, !loads_)}},
            .extent = bytes,
            .data_bytes = bytes,
            .type = type_};
  }

  TensorMap read_map(Warp& warp, Place place) const {
    TensorMap map;
    std::memcpy(&map, place.data(), sizeof map);
    std::string problem = map.problem();
    if (problem.empty() && map.rank != rank_) problem = cat("it has ", map.rank, " dimensions");
    if (problem.empty() && bool(map.im2col) != (mode_ == BoxMode::im2col)) problem = "it was made for another mode";
    if (problem.empty() && mode_ == BoxMode::four_rows && map.box[1] != 1) problem = "its box must be one row high";
    if (!problem.empty())
      warp.fault(Kind::invalid_operand, cat(warp.opcode(), " cannot use its tensor map: ", problem, "."));
    return map;
  }

  Transfer plan_tensor(Warp& warp, int lane) const {
    Place map_place = warp.resolve(far_, lane, sizeof(TensorMap), 64, false);
    TensorMap map = read_map(warp, map_place);
    std::vector<s64> coordinates, offsets;
    for (Operand coordinate : coordinates_) coordinates.push_back(s32(warp.get(coordinate, lane)));
    for (Operand offset : offsets_) offsets.push_back(u16(warp.get(offset, lane)));
    if (coordinates[0] * map.element_bits() % 128)
      warp.fault(Kind::misaligned, cat(warp.opcode(), " starts at element ", coordinates[0],
                                       " of the innermost dimension, which is not a multiple of 16 bytes."));
    Box box = plan_box(map, mode_, coordinates, offsets);
    TensorType type = TensorType(map.type);
    Transfer transfer{{},
                      box.extent,
                      box.data_bytes,
                      map.swizzle_bytes,
                      16u << map.swizzle_atom_shift,
                      map.element_type(),
                      map.nan_fill ? u64{0x7FF77FF77FF77FF7} : 0,
                      type == TensorType::kTfloat32 || type == TensorType::kTfloat32Ftz,
                      map_place};
    transfer.stretches.reserve(box.runs.size());
    for (const BoxRun& run : box.runs)
      transfer.stretches.push_back(
          {run.offset, run.bytes,
           run.address ? warp.resolve(Space::global, run.address, run.bytes, 1, !loads_, lane) : Place{}});
    return transfer;
  }

  void issue_load(Warp& warp, int lane, std::shared_ptr<Transfer> transfer, Place base) const {
    MBarrier& named = MBarrier::at(warp, barrier_, lane);
    u32 own = base.memory->owner->rank, signalled = named.place.memory->owner->rank;
    if (!multicast_ && (paired_ ? own / 2 != signalled / 2 : own != signalled))
      warp.fault(Kind::barrier_misuse,
                 cat(warp.opcode(), " copies to ", base.memory->name, " but signals ", named.name(), "."));
    for (int rank : Lanes{multicast_ ? warp.multicast_ranks(multicast_, lane) : lane_bit(own)}) {
      // With .cta_group::2, the block of each pair that is signalled has the parity of the one that was named.
      MBarrier& barrier = named.in_block(warp, paired_ ? (rank & ~1) | (signalled & 1) : rank, lane);
      Place target{&warp.cluster.blocks[rank].shared, base.offset};
      transfer->announce(warp, lane, target, barrier.transfer(Access::write), barrier.transfer(Access::read));
      barrier.post_transfer(warp, lane, transfer->data_bytes, [=] { transfer->load(target); });
    }
  }

  Access writing(Access access) const {
    if (op_ != Reduction::exchange) access.kind = Access::update, access.scope = Scope::gpu;
    return access;
  }

  void issue_to_peer(Warp& warp, int lane, std::shared_ptr<Transfer> transfer, Place base) const {
    MBarrier& barrier = MBarrier::at(warp, barrier_, lane);
    transfer->announce(warp, lane, base, barrier.transfer(Access::read), writing(barrier.transfer(Access::write)));
    barrier.post_transfer(warp, lane, transfer->data_bytes, [=, op = op_] {
      for (const Stretch& stretch : transfer->stretches)
        if (op == Reduction::exchange && stretch.far.memory) copy_bytes(stretch.far, base, stretch.bytes);
        else if (stretch.far.memory) Reduction{op, transfer->type}.apply(stretch.far, base.data(), stretch.bytes);
    });
  }

  void issue_store(Warp& warp, int lane, std::shared_ptr<Transfer> transfer, Place base) const {
    GroupQueue &reads = warp.unit<StoreReads>().queue, &writes = warp.unit<StoreWrites>().queue;
    Access reading{Access::read, Scope::none, Proxy::async, &reads.timeline, reads.next_tick()};
    transfer->announce(warp, lane, base, reading,
                       writing({Access::write, Scope::none, Proxy::async, &writes.timeline, writes.next_tick()}));
    auto staged = std::make_shared<std::vector<u8>>();
    reads.push(warp, lane_bit(lane), [=, &warp](Mask) {
      staged->resize(transfer->extent);
      for (const Stretch& stretch : transfer->stretches)
        transfer->for_parts(base, stretch, [&](Place place, u32 done, u32 bytes) {
          if (stretch.far.memory && place.has_undefined(bytes))
            UndefinedValues::report(warp, nullptr,
                                    cat("goes from ", describe(place, bytes), " to ", stretch.far.memory->name));
          std::copy_n(place.data(), bytes, staged->data() + stretch.local + done);
        });
    });
    writes.push(warp, lane_bit(lane), [=, &warp, &reads, op = op_, tick = writes.next_tick()](Mask due) {
      reads.finish_through(warp, tick, due);
      for (const Stretch& stretch : transfer->stretches) {
        if (!stretch.far.memory || !stretch.bytes) continue;
        if (op != Reduction::exchange && stretch.far.has_undefined(stretch.bytes))
          UndefinedValues::report(warp, nullptr, cat("is updated in ", describe(stretch.far, stretch.bytes)));
        Reduction{op, transfer->type}.apply(stretch.far, staged->data() + stretch.local, stretch.bytes);
        stretch.far.set_undefined(stretch.bytes, false);
      }
    });
  }

  bool tensor_, loads_, signals_, paired_;
  int rank_ = 0;
  BoxMode mode_ = BoxMode::tile;
  Reduction::Op op_ = Reduction::exchange;
  Type type_ = Type::b8;
  Address local_, far_, barrier_;
  Operand size_, multicast_;
  std::vector<Operand> coordinates_, offsets_;
};

void decode_copy(Decoder& d) { d.run(BulkCopy(d)); }

void decode_commit(Decoder& d) {
  d.run([](Warp& warp, Mask lanes) {
    warp.unit<StoreReads>().queue.commit(lanes);
    warp.unit<StoreWrites>().queue.commit(lanes);
  });
}

void decode_wait(Decoder& d) {
  d.run([only_reads = d.flag("read"), pending = d.immediate(0)](Warp& warp, Mask lanes) {
    GroupQueue &reads = warp.unit<StoreReads>().queue, &writes = warp.unit<StoreWrites>().queue;
    Mask waiting = 0;
    for (int lane : Lanes{lanes})
      waiting |= Mask((only_reads ? reads : writes).last_tick_due(lane, pending) > 0) << lane;
    if (!waiting) return;
    // A store is slow: other warps run for as long as they can before it finishes.
    auto finished = std::make_shared<bool>();
    warp.cluster.post(warp, [=, &warp, &reads, &writes] {
      reads.wait(warp, lanes, pending);
      if (!only_reads) writes.wait(warp, lanes, pending);
      *finished = true;
    });
    warp.suspend(waiting, {[=] { return *finished; }, [] { return std::string("for its bulk stores"); }});
  });
}

void decode_prefetch(Decoder& d) {
  d.ignore({"1d", "2d", "3d", "4d", "5d", "L2", "global", "tile", "tile::gather4", "im2col", "L2::cache_hint"});
  Address map = d.address(0, Space::generic);
  d.term(d.operand_count() - 1);
  d.run([=](Warp& warp, Mask lanes) { warp.resolve(map, first_lane(lanes), sizeof(TensorMap), 64, false); });
}

const Opcodes kOpcodes = {
    {"cp.async.bulk", decode_copy},
    {"cp.async.bulk.tensor", decode_copy},
    {"cp.reduce.async.bulk", decode_copy},
    {"cp.reduce.async.bulk.tensor", decode_copy},
    {"cp.async.bulk.commit_group", decode_commit},
    {"cp.async.bulk.wait_group", decode_wait},
    {"cp.async.bulk.prefetch.tensor", decode_prefetch},
};

}  // namespace
}  // namespace sim
