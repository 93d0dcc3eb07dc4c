cmake_minimum_required(VERSION 3.18...4.0)
project(gradgate LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

nanobind_add_module(_native NOMINSIZE
  csrc/module.cpp csrc/module_steps.cpp csrc/describe.cpp csrc/dispatch.cpp csrc/steps.cpp
  csrc/table.cpp csrc/team.cpp csrc/units.cpp)
target_compile_options(_native PRIVATE -Wall -Wextra)
target_link_libraries(_native PRIVATE Threads::Threads)

# The same kernel sources, compiled once for each instruction set.
function(add_kernels isa)
  add_library(kernels_${isa} OBJECT csrc/kernels.cpp csrc/step_kernels.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE GRADGATE_ISA=${isa})
  target_compile_options(kernels_${isa} PRIVATE -O3 -fno-math-errno -Wall -Wextra ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${isa})
endfunction()

add_kernels(baseline)

include(CheckCXXSourceCompiles)
check_cxx_source_compiles("
  #ifndef __x86_64__
  #error
  #endif
  int main() {}" GRADGATE_X86_64)
if(GRADGATE_X86_64)
  add_kernels(avx2 -mavx2 -mfma -mf16c)
  target_compile_definitions(_native PRIVATE GRADGATE_HAS_AVX2)
endif()

install(TARGETS _native LIBRARY DESTINATION gradgate/_kernels)
