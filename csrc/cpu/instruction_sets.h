// Which builds of the kernels this processor can run; see instruction_sets.cmake.
#pragma once

#include <string>

namespace fastmine {

// Their names, slowest first, with spaces between.
inline std::string supported_instruction_sets() {
  std::string names = "portable";
#if defined(__x86_64__)
#define FASTMINE_HAS __builtin_cpu_supports
  if (!(FASTMINE_HAS("avx2") && FASTMINE_HAS("fma") && FASTMINE_HAS("bmi2"))) return names;
  names += " avx2";
  if (!(FASTMINE_HAS("avx512f") && FASTMINE_HAS("avx512bw") && FASTMINE_HAS("avx512dq") &&
        FASTMINE_HAS("avx512vl"))) {
    return names;
  }
  names += FASTMINE_HAS("avx512vnni") ? " avx512 avx512vnni" : " avx512";
#undef FASTMINE_HAS
#endif
  return names;
}

}  // namespace fastmine
