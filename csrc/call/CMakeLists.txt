add_library(mgpu_call STATIC launch.cc xla.cc)
target_include_directories(mgpu_call PUBLIC ${PROJECT_SOURCE_DIR}/csrc)
target_include_directories(mgpu_call SYSTEM PUBLIC ${MGPU_XLA_INCLUDE})
