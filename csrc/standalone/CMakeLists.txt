# Programs that exercise the CPU kernels without Python; see tools/sanitize.py and bench/peak.py.
cmake_minimum_required(VERSION 3.24)
project(fastmine_standalone LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
include(../cpu/instruction_sets.cmake)
include_directories(..)
find_package(Threads REQUIRED)

foreach(set IN LISTS FASTMINE_INSTRUCTION_SETS)
  add_executable(${set} random_problems.cpp ../cpu/distances/api.cpp ../cpu/search/api.cpp
    ../cpu/hinge/api.cpp ../cpu/softmax/api.cpp
    ../cpu/importance/classifier.cpp ../cpu/importance/outer_products.cpp
    ../cpu/importance/scales.cpp)
  target_link_libraries(${set} PRIVATE Threads::Threads)
  add_library(peak_${set} MODULE peak.cpp)
  foreach(target ${set} peak_${set})
    target_compile_options(${target} PRIVATE ${FASTMINE_FLAGS} ${FASTMINE_FLAGS_${set}})
  endforeach()
endforeach()
