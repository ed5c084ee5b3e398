# The builds of the CPU kernels. instruction_sets.h says which of them a processor can run.
set(FASTMINE_FLAGS -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi)
set(FASTMINE_INSTRUCTION_SETS portable)
# The compiler is asked, since an Arm machine may run an x86-64 Python under emulation.
include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ "" FASTMINE_X86_64)
if(FASTMINE_X86_64)
  list(APPEND FASTMINE_INSTRUCTION_SETS avx2 avx512 avx512vnni)
  set(FASTMINE_FLAGS_avx2 -mavx2 -mfma -mbmi2)
  # GCC 12 warns about its own AVX-512 headers.
  set(FASTMINE_FLAGS_avx512 ${FASTMINE_FLAGS_avx2} -mavx512f -mavx512bw -mavx512dq -mavx512vl
      -Wno-uninitialized $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized>)
  set(FASTMINE_FLAGS_avx512vnni ${FASTMINE_FLAGS_avx512} -mavx512vnni)
endif()
