cmake_minimum_required(VERSION 3.24)
project(fastmine_sanitize LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CSRC ${PROJECT_SOURCE_DIR}/../../csrc)
include(${CSRC}/cpu/instruction_sets.cmake)
find_package(Threads REQUIRED)

foreach(set IN LISTS FASTMINE_INSTRUCTION_SETS)
  add_executable(${set} driver.cpp ${CSRC}/cpu/metric/api.cpp
    ${CSRC}/cpu/importance/classifier.cpp ${CSRC}/cpu/importance/outer_products.cpp)
  target_include_directories(${set} PRIVATE ${CSRC})
  target_compile_options(${set} PRIVATE ${FASTMINE_FLAGS} ${FASTMINE_FLAGS_${set}})
  target_link_libraries(${set} PRIVATE Threads::Threads)
endforeach()
