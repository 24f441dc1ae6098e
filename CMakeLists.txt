cmake_minimum_required(VERSION 3.22)
project(mgpu LANGUAGES CXX)

option(MGPU_WERROR "Treat compiler warnings as errors" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
add_compile_options(-Wall -Wextra $<$<BOOL:${MGPU_WERROR}>:-Werror>)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
endif()

# XLA's FFI headers come with jaxlib. A handler runs on the jaxlib that it was built with, and on newer ones.
if(NOT MGPU_XLA_INCLUDE)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
  execute_process(
    COMMAND ${Python_EXECUTABLE} -c "import jaxlib; print(jaxlib.__path__[0] + '/include', end='')"
    OUTPUT_VARIABLE MGPU_XLA_INCLUDE COMMAND_ERROR_IS_FATAL ANY)
endif()

add_subdirectory(csrc/call)
add_subdirectory(csrc/launch)
add_subdirectory(csrc/sim)
install(TARGETS mgpu_launch mgpu_sim LIBRARY DESTINATION mgpu/_native)
