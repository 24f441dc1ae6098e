// One launch: its buffers, its options, and the scheduling of its clusters.
#pragma once

#include "sim/exec/device.h"
#include "sim/exec/observer.h"
#include "sim/exec/report.h"

namespace sim {

class Cluster;
struct Names;

struct Dim3 {
  u32 x = 1, y = 1, z = 1;
  u64 count() const { return u64{x} * y * z; }
  Dim3 unravel(u64 index) const { return {u32(index % x), u32(index / x % y), u32(index / x / y)}; }
  std::string text() const { return cat("(", x, ", ", y, ", ", z, ")"); }
};

struct Options {
  std::unique_ptr<Observer> (*make_observer)(Cluster&) = nullptr;  // Null turns the checks off.
  // Seed 0 runs warps in turn and finishes asynchronous work as late as possible. Others draw both at random.
  u64 seed = 0;
  u64 step_limit = u64{1} << 30;  // Warp instructions of one cluster.
  bool starts_early = false;  // A programmatic dependent launch: the previous kernel counts as running until awaited.
};

struct Shape {
  Dim3 grid, block, cluster;  // The grid counts blocks.
  u32 dynamic_shared_bytes = 0;
  // What else limits the blocks that run at once, or 0 if unknown: each thread's registers, each block's columns.
  u32 registers = 0, tensor_columns = 0;
  u32 multiprocessors = 0, largest_cluster = 0;  // Of the simulated GPU, or 0 for the flagship's.
  bool is_from_mosaic = false;                   // JAX's Mosaic GPU built it, as it does for Pallas.

  u64 clusters() const { return grid.count() / cluster.count(); }
  Dim3 in_clusters(Dim3 blocks) const { return {blocks.x / cluster.x, blocks.y / cluster.y, blocks.z / cluster.z}; }
};

class Grid {
 public:
  // Throws InputError if the kernel cannot be launched in this shape.
  Grid(const Program& program, const Shape& shape, const Options& options);

  // Returns the buffer's simulated address. Unless `defined`, its contents are poisoned.
  u64 add_buffer(std::string name, void* data, u64 bytes, bool writable, bool defined);
  void set_parameter(size_t index, const void* data, size_t bytes);
  // Faults end up in `report`. Throws Interrupted once `interrupt` is set.
  void run(const std::atomic<bool>* interrupt = nullptr);

  // Takes the next cluster that has not started, which will then never start by itself.
  std::optional<u64> claim_cluster();
  // The same among those that wait for room: as many as fit on the device count as started from the beginning.
  std::optional<u64> claim_queued_cluster();
  Dim3 first_block_of(u64 cluster) const;
  void stop_if_asked(u64 cluster) const;
  bool delays_signals() const { return patience_; }

  struct Occupancy {
    u64 blocks;           // On one multiprocessor.
    std::string limit;    // The resource that allows no more.
    u64 multiprocessors;  // Those that clusters of this size can use.
  };
  Occupancy occupancy() const;

  const Program& program;
  Shape shape;
  const Options options;
  const Device device;
  std::deque<Memory> buffers;
  Memory parameters, constants;
  std::shared_ptr<const Names> names;  // Null for PTX that does not come from mgpu.
  Report report;
  std::once_flag observers_prepared;
  std::shared_ptr<void> observers_state;  // What the clusters' observers share.

 private:
  void validate() const;
  void work(u64 capacity);
  void record_failure(u64 cluster, std::exception_ptr failure);

  u64 resident_clusters_;
  u64 patience_ = 0;  // How many more turns of warps may be spent on delaying signals.
  std::atomic<u64> next_cluster_ = 0, claimed_from_queue_ = 0;
  const std::atomic<bool>* interrupt_ = nullptr;
  std::mutex mutex_;
  std::atomic<u64> failed_cluster_ = ~u64{0};
  std::exception_ptr failure_;
};

// For a launch that has ended well.
void report_unwritten_outputs(Grid& grid);

}  // namespace sim
