// mgpu's launches on the CPU: the custom call that XLA makes, and the same from Python.
#include <sstream>

#include "call/export.h"
#include "call/host.h"
#include "call/xla.h"
#include "sim/exec/names.h"
#include "sim/interrupt.h"
#include "sim/policy.h"
#include "sim/program_cache.h"
#include "sim/units/tensor_map.h"

namespace sim {
namespace {

namespace call = mgpu::call;
namespace ffi = xla::ffi;

Dim3 to_dim3(call::Dim3 extents) { return {extents[0], extents[1], extents[2]}; }

std::pair<std::string_view, std::string_view> split_first_line(std::string_view text) {
  size_t end = std::min(text.find('\n'), text.size());
  return {text.substr(0, end), text.substr(end)};
}

void pass_arguments(Grid& grid, const call::Launch& launch, void* const* pointers) {
  constexpr std::string_view kRoles[] = {"input", "in-out", "output", "workspace", "zeroed workspace"};
  if (grid.program.kernel().parameters.size() != launch.buffers.size() + launch.tensor_maps.size())
    throw InputError("the kernel's parameters do not match its launch description");
  std::vector<u64> addresses;
  std::map<call::Role, int> counts;
  for (const call::Buffer& buffer : launch.buffers) {
    void* data = pointers[addresses.size()];
    if (buffer.role == call::Role::kZeroedWorkspace && buffer.bytes) std::memset(data, 0, buffer.bytes);
    bool defined = buffer.role != call::Role::kOutput && buffer.role != call::Role::kWorkspace;
    addresses.push_back(grid.add_buffer(cat(kRoles[int(buffer.role)], " ", counts[buffer.role]++), data, buffer.bytes,
                                        buffer.role != call::Role::kInput, defined));
    if (grid.names) {
      const Region& region = grid.names->buffers.at(addresses.size() - 1);
      if (region.start || region.span() > buffer.bytes) throw InputError("the kernel's debug information is damaged");
      grid.buffers.back().region = &region;
      grid.buffers.back().name = region.name;
    }
    grid.set_parameter(addresses.size() - 1, &addresses.back(), sizeof(u64));
  }
  size_t parameter = addresses.size();
  for (const call::TensorMap& description : launch.tensor_maps) {
    TensorMap map = TensorMap::encode(description, addresses.at(description.buffer));
    grid.set_parameter(parameter++, &map, sizeof map);
  }
}

// The checker gives its advice in PTX. Kernels that come through XLA were written in mgpu or in Pallas.
void translate_advice(Report& report, bool is_pallas) {
  constexpr std::string_view kNames[][3] = {
      {"Put fence.proxy.async after the ordinary stores", "mgpu.commit_shared()", "plgpu.commit_smem()"},
      {"Put fence.proxy.async after the ordinary loads", "mgpu.commit_shared(), or ring.release() without after_wgmma",
       "plgpu.commit_smem()"},
      {"Put fence.proxy.async.global", "mgpu.commit_global()", ""},
      {"Both need the scope .cluster", "leave `orders` at its default, in the arrival and in the wait",
       "a plgpu.ClusterBarrier"},
      {"Put a barrier", "mgpu.warpgroup_barrier() or mgpu.block_barrier()",
       "plgpu.barrier_arrive() and plgpu.barrier_wait()"},
      {"Put a warp barrier", "mgpu.warp_barrier()", ""},
      {"Commit the wgmma", "mgpu.wgmma_commit() and mgpu.wgmma_wait()",
       "plgpu.wgmma_wait(), or a pipeline's delay_release"},
      {"wait for it with cp.async.bulk", "ctx.await_async_copy()", "plgpu.wait_smem_to_gmem()"},
      {"Wait on the copy's mbarrier", "barrier.wait()", "plgpu.barrier_wait()"},
      {"Put griddepcontrol.wait", "mgpu.griddepcontrol_wait()", "plgpu.griddepcontrol_wait()"},
      {"Put tcgen05.fence::before_thread_sync", "pass orders_tensor_core=True to both",
       "give the plgpu.Barrier orders_tensor_core=True"},
      {"tcgen05.wait::ld", "", "plgpu.wait_load_tmem()"},
      {"tcgen05.wait::st", "", "plgpu.commit_tmem()"},
      {"tcgen05.commit", "", "plgpu.tcgen05_commit_arrive() and plgpu.barrier_wait()"},
  };
  for (Finding& finding : report.findings) {
    std::string names;
    for (auto& row : kNames)
      if (std::string_view name = row[1 + is_pallas]; !name.empty() && finding.message.find(row[0]) != std::string::npos)
        names += cat(" (In ", is_pallas ? "Pallas: " : "mgpu: ", name, ".)");
    finding.message += names;
  }
}

// Returns the error that the launch ends with, or nothing.
std::string run(const call::Call& decoded, void* const* buffers) {
  const call::Launch& launch = decoded.launch;
  std::shared_ptr<const Program> program = cached_program(decoded.code, decoded.entry);
  Policy policy = Policy::current();
  policy.options.starts_early = launch.uses_pdl;
  Shape shape{to_dim3(launch.grid), to_dim3(launch.block), to_dim3(launch.cluster), launch.shared_bytes};
  // The first line of the debug information has the kernel's resources and the GPU's size, and the rest its names.
  auto [resources, names] = split_first_line(decoded.debug_info);
  std::istringstream(std::string(resources)) >> shape.registers >> shape.tensor_columns >> shape.multiprocessors >>
      shape.largest_cluster >> shape.is_from_mosaic;
  Grid grid(*program, shape, policy.options);
  if (!resources.empty()) grid.names = std::make_shared<Names>(Names::parse(names));
  pass_arguments(grid, launch, buffers);
  run_interruptibly(grid);
  translate_advice(grid.report, shape.is_from_mosaic);
  return policy.conclude(grid.report);
}

ffi::Error simulate(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes) {
  try {
    call::Call decoded = call::DecodeCall(attributes);
    std::string error = run(decoded, call::BufferAddresses(decoded.launch, operands, results).data());
    return error.empty() ? ffi::Error::Success() : ffi::Error(ffi::ErrorCode::kAborted, error);
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(error.what());
  }
}

}  // namespace
}  // namespace sim

MGPU_EXPORT XLA_FFI_Error* mgpu_sim_handler(XLA_FFI_CallFrame* frame) {
  static auto* handler = xla::ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs().To(sim::simulate).release();
  return handler->Call(frame);
}

MGPU_EXPORT const char* mgpu_sim_launch(const mgpu::call::HostCall* call, void* const* buffers) {
  return mgpu::call::ErrorOf([&] {
    if (std::string error = sim::run(call->Decode(), buffers); !error.empty()) throw std::runtime_error(error);
  });
}
