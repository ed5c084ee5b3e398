# Builds fastmine._native.cuda where nvcc 12 or newer works. In the environment, FASTMINE_CUDA=0
# leaves it out, FASTMINE_CUDA=1 makes its absence an error, CUDACXX names the compiler, and
# CUDAARCHS the architectures.
macro(fastmine_without_cuda reason)
  if("$ENV{FASTMINE_CUDA}" STREQUAL "1")
    message(FATAL_ERROR "FASTMINE_CUDA is 1, but ${reason}")
  endif()
  message(STATUS "Building without the CUDA kernels: ${reason}")
  # A module from an earlier build in place would go on being imported.
  file(GLOB stale ${FASTMINE_OUTPUT}/cuda.*)
  if(stale)
    file(REMOVE ${stale})
  endif()
  return()
endmacro()

if("$ENV{FASTMINE_CUDA}" STREQUAL "0")
  fastmine_without_cuda("FASTMINE_CUDA is 0")
elseif(NOT "$ENV{FASTMINE_CUDA}" MATCHES "^1?$")
  message(FATAL_ERROR "FASTMINE_CUDA is '$ENV{FASTMINE_CUDA}'; it must be 0, 1 or unset")
endif()

if(FASTMINE_ZIG)
  fastmine_without_cuda("nvcc cannot work with Zig's compiler, so it needs Linux with GCC or Clang")
endif()

if(CMAKE_VERSION VERSION_LESS 3.25.2)
  fastmine_without_cuda("C++20 in CUDA needs CMake 3.25.2 or newer")
endif()

include(CheckLanguage)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
check_language(CUDA)
if(NOT CMAKE_CUDA_COMPILER)
  fastmine_without_cuda("no working nvcc was found")
endif()

execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE banner)
if(NOT banner MATCHES "release ([0-9.]+)" OR CMAKE_MATCH_1 VERSION_LESS 12)
  fastmine_without_cuda("${CMAKE_CUDA_COMPILER} is not nvcc 12 or newer")
endif()
set(nvcc_release ${CMAKE_MATCH_1})
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # Machine code also runs on later GPUs of the same major number. The others compile the PTX of
  # sm_90, which takes a driver at least as new as nvcc, so Blackwell gets machine code if it can.
  set(CMAKE_CUDA_ARCHITECTURES 75-real 80-real 90)
  if(nvcc_release VERSION_GREATER_EQUAL 12.8)
    list(APPEND CMAKE_CUDA_ARCHITECTURES 100-real 120-real)
  endif()
endif()
enable_language(CUDA)

pybind11_add_module(cuda_kernels NO_EXTRAS bindings.cpp batch_hard.cu classifier.cu)
target_compile_options(cuda_kernels PRIVATE
  $<$<COMPILE_LANGUAGE:CUDA>:-lineinfo --threads=0>
  $<$<COMPILE_LANGUAGE:CXX>:-O1>)
# Keeps this copy of the CUDA runtime and the one that torch loads out of each other's way.
target_link_options(cuda_kernels PRIVATE LINKER:--exclude-libs,ALL)
set_target_properties(cuda_kernels PROPERTIES
  OUTPUT_NAME cuda LIBRARY_OUTPUT_DIRECTORY ${FASTMINE_OUTPUT})
