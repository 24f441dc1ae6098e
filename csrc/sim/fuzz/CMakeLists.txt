# The fuzz target, which needs Clang. docs/simulator.md says how to run it.
add_executable(ptx_fuzzer ptx_fuzzer.cc ${sim_sources})
set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
target_include_directories(ptx_fuzzer PRIVATE ${PROJECT_SOURCE_DIR}/csrc)
target_compile_options(ptx_fuzzer PRIVATE ${sim_options} -O1 -gline-tables-only ${sanitizers})
target_compile_definitions(ptx_fuzzer PRIVATE _GLIBCXX_ASSERTIONS)
target_link_options(ptx_fuzzer PRIVATE ${sanitizers})
target_precompile_headers(ptx_fuzzer PRIVATE ../base.h)
