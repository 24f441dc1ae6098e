add_library(mgpu_launch SHARED activity.cc driver.cc host_api.cc kernel.cc xla_handler.cc)
target_link_libraries(mgpu_launch PRIVATE mgpu_call ${CMAKE_DL_LIBS})
