# The PTX simulator. To build it alone: cmake --build <folder> --target mgpu_sim
find_package(Threads REQUIRED)

# A file of instructions registers its own opcodes, so adding the file is all it takes.
file(GLOB sim_sources CONFIGURE_DEPENDS base.cc ptx/*.cc exec/*.cc instructions/*.cc units/*.cc check/*.cc)
add_library(mgpu_sim SHARED ${sim_sources} api.cc interrupt.cc policy.cc program_cache.cc xla_handler.cc)
# Registers are viewed at several widths, and a contracted multiply-add would round differently from the GPU.
set(sim_options -fno-strict-aliasing -ffp-contract=off -fno-math-errno)
target_compile_options(mgpu_sim PRIVATE -O2 ${sim_options})
set_source_files_properties(units/tensor_core.cc PROPERTIES COMPILE_OPTIONS -O3 SKIP_PRECOMPILE_HEADERS ON)
target_precompile_headers(mgpu_sim PRIVATE base.h)
target_link_libraries(mgpu_sim PRIVATE mgpu_call Threads::Threads)

option(MGPU_FUZZ "Build the simulator's fuzz target" OFF)
if(MGPU_FUZZ)
  add_subdirectory(fuzz)
endif()
