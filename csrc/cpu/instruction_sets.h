// Which builds of the kernels this processor can run; see instruction_sets.cmake.
#pragma once

#include <string>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

namespace fastmine {

// Their names, slowest first, with spaces between. This reads cpuid itself, because Zig's
// __builtin_cpu_supports can deny every feature.
inline std::string supported_instruction_sets() {
  std::string names = "portable";
#if defined(__x86_64__)
  const auto all = [](unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; };
  unsigned eax, ebx, ecx, edx;
  __cpuid(1, eax, ebx, ecx, edx);
  if (!all(ecx, bit_OSXSAVE | bit_AVX | bit_FMA)) return names;
  if (!__get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx)) return names;

  // A register is usable only if the system saves it when it switches threads.
  constexpr unsigned kAvxRegisters = 0x06, kAvx512Registers = 0xe6;
  unsigned saved;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(edx) : "c"(0));

  if (!all(saved, kAvxRegisters) || !all(ebx, bit_AVX2 | bit_BMI2)) return names;
  names += " avx2";
  constexpr unsigned kAvx512 = bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL;
  if (!all(saved, kAvx512Registers) || !all(ebx, kAvx512)) return names;
  names += all(ecx, bit_AVX512VNNI) ? " avx512 avx512vnni" : " avx512";
#endif
  return names;
}

}  // namespace fastmine
