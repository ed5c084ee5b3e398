cmake_minimum_required(VERSION 3.24)
project(fastmine LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_INTERPROCEDURAL_OPTIMIZATION OFF)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

option(FASTMINE_ZIG "The compiler is Zig's; setup.py chooses it where the system has none" OFF)
if(FASTMINE_ZIG)
  # Zig turns -O3 into -O2 unless it is addressed to Clang, and keeps a register for the frame.
  add_compile_options("SHELL:-Xclang -O3" -fomit-frame-pointer)
  # Its linker has neither --dependency-file nor Apple's -bundle.
  set(CMAKE_LINK_DEPENDS_USE_LINKER OFF)
  set(CMAKE_SHARED_MODULE_CREATE_CXX_FLAGS -shared)
endif()

set(FASTMINE_OUTPUT ${PROJECT_SOURCE_DIR}/fastmine/_native CACHE PATH "Where the modules go")
include_directories(csrc)
include(csrc/cpu/instruction_sets.cmake)

if(CMAKE_CROSSCOMPILING)
  find_package(Python REQUIRED COMPONENTS Development.Module)
else()
  find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
endif()
find_package(pybind11 CONFIG REQUIRED)

# Builds fastmine._native.<instruction set>.<name> for each instruction set. Separate modules keep
# the linker from merging one set's inline functions into another's. The bindings are compiled
# once, with no special instructions, so every module can be imported on any processor.
function(fastmine_cpu_module name bindings)
  add_library(${name}_bindings OBJECT ${bindings})
  target_link_libraries(${name}_bindings PRIVATE pybind11::module)
  target_compile_options(${name}_bindings PRIVATE -O2)
  add_custom_target(${name})
  foreach(set IN LISTS FASTMINE_INSTRUCTION_SETS)
    pybind11_add_module(${name}_${set} NO_EXTRAS $<TARGET_OBJECTS:${name}_bindings> ${ARGN})
    target_compile_options(${name}_${set} PRIVATE ${FASTMINE_FLAGS} ${FASTMINE_FLAGS_${set}})
    set_target_properties(${name}_${set} PROPERTIES
      OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${FASTMINE_OUTPUT}/${set})
    add_dependencies(${name} ${name}_${set})
  endforeach()
endfunction()

foreach(part cpu cuda)
  if(EXISTS ${PROJECT_SOURCE_DIR}/csrc/${part}/CMakeLists.txt)
    add_subdirectory(csrc/${part})
  endif()
endforeach()
