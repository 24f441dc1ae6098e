// The accesses that each 16 bytes of memory have seen, as far as later ones could conflict with them.
#pragma once

#include "sim/exec/observer.h"

namespace sim {

constexpr u64 kCellBytes = Footprint::kCellBytes;

// The accesses that one instruction made to one cell. The cell is cut into pieces of 2**shift bytes, and `lanes` are
// those that would access piece 0: each further piece is accessed by the next lanes but `stride`. So one record
// stands for a whole coalesced request, and still tells which lane touched which byte.
struct Record {
  u32 tick, instruction, cluster;
  Mask lanes;
  u16 agent;
  u16 bytes;  // A bit for each byte of the cell.
  Access::Kind kind : 2;
  Scope scope : 2;
  Level zone : 4;
  Proxy proxy : 3;
  bool asynchronous : 1;
  bool any_lane : 1;  // Several lanes wrote one value, and any of them counts as its author.
  u8 shift : 3;
  u8 stride : 3;
  bool superseded : 1 = false;  // Another thread wrote the same value, so only a later write conflicts with it.

  Mask lanes_at(int byte) const { return std::rotl(lanes, (byte >> shift) * stride); }
};
static_assert(sizeof(Record) == 24);

// A vector with room for one record in place, which is all that most of global memory needs.
class Cell {
 public:
  Record* begin() { return more_ ? more_.get() : &first_; }
  Record* end() { return begin() + size_; }
  void clear() { size_ = 0; }
  void erase(Record* record) { *record = begin()[--size_]; }
  void push(const Record& record) {
    if (size_ == capacity_) {
      auto larger = std::make_unique_for_overwrite<Record[]>(capacity_ *= 2);
      std::copy(begin(), end(), larger.get());
      more_ = std::move(larger);
    }
    begin()[size_++] = record;
  }

 private:
  Record first_;
  u32 size_ = 0, capacity_ = 1;
  std::unique_ptr<Record[]> more_;
};

// One record that stands for the same in each of some cells of a page.
struct Sweep {
  Record record;
  u64 cells;
};

// Pages appear when first touched. Clusters on different threads share those of global memory, under their locks.
class PagedShadow : public Shadow {
 public:
  static constexpr u64 kPageBytes = Footprint::kPageBytes, kPageCells = kPageBytes / kCellBytes;
  struct Page {
    std::mutex mutex;
    std::array<Cell, kPageCells> cells;
    // While only TMA and tensor cores use a page, it has these in place of records in its cells.
    std::vector<Sweep> sweeps;
    bool uses_cells = false;
    // The records that crowded cells have set aside, by the cell's offset. Most accesses need not look at them.
    std::unique_ptr<std::map<u64, std::vector<Record>>> retired;

    void spread_sweeps() {
      uses_cells = true;
      for (const Sweep& sweep : std::exchange(sweeps, {}))
        for (u64 left = sweep.cells; left; left &= left - 1) cells[std::countr_zero(left)].push(sweep.record);
    }
  };

  explicit PagedShadow(u64 bytes) : pages_(bytes / kPageBytes + 1) {}
  ~PagedShadow() override {
    for (Page* page : pages_) delete page;
  }
  // Reading a counter after many blocks have updated it takes time in proportion to readers times updaters.
  u64 checks_left_for_reads = 1 << 22;

  Page& page_at(u64 offset) {
    std::atomic<Page*>& slot = pages_[offset / kPageBytes];
    Page* page = slot.load(std::memory_order_acquire);
    if (page) return *page;
    auto fresh = std::make_unique<Page>();
    return slot.compare_exchange_strong(page, fresh.get()) ? *fresh.release() : *page;
  }

 private:
  std::vector<std::atomic<Page*>> pages_;
};

}  // namespace sim
