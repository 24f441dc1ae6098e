#include "launch/kernel.h"

#include <bit>
#include <map>
#include <tuple>

namespace mgpu::launch {
namespace {

constexpr uint32_t kPortableClusterSize = 8;

uint32_t ClusterSize(const call::Launch& launch) { return launch.cluster[0] * launch.cluster[1] * launch.cluster[2]; }

// The driver's enums count 0 for none, then 1 for the smallest size, doubling from there.
int SizeCode(uint32_t bytes, uint32_t smallest) { return static_cast<int>(std::bit_width(bytes / smallest)); }

void Encode(const call::TensorMap& map, void* buffer, EncodedTensorMap* encoded) {
  void* address = static_cast<char*>(buffer) + map.byte_offset;
  const auto type = static_cast<int>(map.type);
  const auto rank = static_cast<uint32_t>(map.dims.size());
  const int swizzle = SizeCode(map.swizzle_bytes, 32), promotion = SizeCode(map.l2_promotion_bytes, 64);
  const uint64_t no_strides = 0;  // The driver refuses a null pointer, even for one dimension.
  const uint64_t* strides = rank > 1 ? map.byte_strides.data() : &no_strides;
  const auto& im2col = map.im2col;
  Check(im2col ? Cuda().TensorMapEncodeIm2col(encoded, type, rank, address, map.dims.data(), strides,
                                              im2col->lower_corner.data(), im2col->upper_corner.data(),
                                              im2col->channels, im2col->pixels, map.element_strides.data(), 0, swizzle,
                                              promotion, 0)
               : Cuda().TensorMapEncodeTiled(encoded, type, rank, address, map.dims.data(), strides, map.box.data(),
                                             map.element_strides.data(), 0, swizzle, promotion, 0),
        "encode a TMA descriptor");
}

}  // namespace

std::shared_ptr<Code> Code::Share(std::string_view cubin, std::string_view entry, const call::Launch& launch) {
  using Key = std::tuple<std::string, std::string, uint32_t, uint32_t, uint32_t>;
  struct Registry {
    std::mutex mutex;
    std::map<Key, std::weak_ptr<Code>> codes;
  };
  static auto& registry = *new Registry;  // XLA's threads may outlive static destructors.

  const std::scoped_lock lock(registry.mutex);
  std::erase_if(registry.codes, [](const auto& row) { return row.second.expired(); });
  auto& slot = registry.codes[Key(cubin, entry, launch.capability, launch.shared_bytes, ClusterSize(launch))];
  auto code = slot.lock();
  if (!code) slot = code = std::make_shared<Code>(cubin, entry, launch);
  return code;
}

Code::Code(std::string_view cubin, std::string_view entry, const call::Launch& launch)
    : cubin_(cubin),
      entry_(entry),
      capability_(launch.capability),
      shared_bytes_(launch.shared_bytes),
      cluster_size_(ClusterSize(launch)) {}

Code::~Code() {
  for (const Loaded& loaded : loaded_) {
    const ScopedContext scope(loaded.context);
    const ScopedRelaxedCapture relaxed;
    Cuda().ModuleUnload(loaded.module);
  }
}

Function Code::In(Context context) {
  const std::scoped_lock lock(mutex_);
  for (const Loaded& loaded : loaded_) {
    if (loaded.context == context) return loaded.function;
  }
  return loaded_.emplace_back(Load(context)).function;
}

void Code::CheckDevice() const {
  int device, major, minor;
  Check(Cuda().CtxGetDevice(&device), "find the GPU");
  Check(Cuda().DeviceGetAttribute(&major, kDeviceCapabilityMajor, device), "query the GPU");
  Check(Cuda().DeviceGetAttribute(&minor, kDeviceCapabilityMinor, device), "query the GPU");
  const auto own = static_cast<uint32_t>(10 * major + minor);
  // The targets from sm_90a to sm_103a run on one architecture alone. The others serve their generation.
  if (own == capability_ || ((own < 90 || own >= 120) && own / 10 == capability_ / 10 && own > capability_)) return;
  throw std::runtime_error("It was built for sm_" + std::to_string(capability_) + ", and this GPU is sm_" +
                           std::to_string(own) +
                           ". Build it for this GPU (see mgpu.target and MGPU_TARGET), or set JAX_PLATFORMS=cpu to "
                           "run it in the simulator.");
}

Code::Loaded Code::Load(Context context) const {
  const ScopedContext scope(context);
  const ScopedRelaxedCapture relaxed;
  CheckDevice();
  Loaded loaded{context, nullptr, nullptr};
  Check(Cuda().ModuleLoadData(&loaded.module, cubin_.data()), "load its cubin (is the driver older than ptxas?)");
  try {
    Check(Cuda().ModuleGetFunction(&loaded.function, loaded.module, entry_.c_str()), "find it in its cubin");
    Check(Cuda().FuncSetAttribute(loaded.function, kFunctionMaxDynamicSharedBytes, static_cast<int>(shared_bytes_)),
          "give it " + std::to_string(shared_bytes_) + " bytes of shared memory");
    if (cluster_size_ > kPortableClusterSize) {
      Check(Cuda().FuncSetAttribute(loaded.function, kFunctionNonPortableClusterSize, 1),
            "allow it clusters of over 8 blocks");
    }
  } catch (...) {
    Cuda().ModuleUnload(loaded.module);
    throw;
  }
  return loaded;
}

Context ContextOf(Stream stream) {
  Context context;
  Check(Cuda().StreamGetCtx(stream, &context), "find the stream's context");
  return context;
}

void Kernel::Enqueue(std::span<void*> buffers, Context context, Stream stream) const {
  const ScopedContext scope(context);
  std::vector<EncodedTensorMap> maps(launch.tensor_maps.size());
  std::vector<void*> parameters;
  parameters.reserve(buffers.size() + maps.size());
  for (size_t i = 0; i < buffers.size(); ++i) {
    parameters.push_back(&buffers[i]);
    if (const call::Buffer& buffer = launch.buffers[i]; buffer.role == call::Role::kZeroedWorkspace && buffer.bytes) {
      Check(Cuda().MemsetD8Async(buffers[i], 0, buffer.bytes, stream), "zero a workspace");
    }
  }
  for (size_t i = 0; i < maps.size(); ++i) {
    Encode(launch.tensor_maps[i], buffers[launch.tensor_maps[i].buffer], &maps[i]);
    parameters.push_back(&maps[i]);
  }
  // The cubin itself states the cluster's shape.
  const int mode_id = launch.is_cooperative ? kLaunchCooperative : kLaunchProgrammaticStreamSerialization;
  const LaunchAttribute mode{mode_id, 1, {}};
  const LaunchConfig config{
      launch.grid, launch.block, launch.shared_bytes, stream, &mode, launch.is_cooperative || launch.uses_pdl};
  Check(Cuda().LaunchKernelEx(&config, code->In(context), parameters.data(), nullptr), "launch it");
}

}  // namespace mgpu::launch
