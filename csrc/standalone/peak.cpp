// The processor's top rate of multiply-adds: independent chains that never leave the registers.
#include "cpu/search/quantized.h"

using namespace fastmine;

namespace {

template <class Sum, class V, class Step>
int64_t spin(int64_t rounds, V operand, Step step) {
  constexpr int kChains = 12;
  Sum sums[kChains] = {};
  for (int64_t round = 0; round < rounds; ++round) {
    FASTMINE_UNROLL for (int chain = 0; chain < kChains; ++chain) {
      // Hides the operand's value, so that no product is shared or hoisted.
#if defined(__aarch64__)
      asm volatile("" : "+w"(operand));
#else
      asm volatile("" : "+v"(operand));
#endif
      sums[chain] = step(sums[chain], operand, operand);
    }
  }
  Sum kept[kChains];
  FASTMINE_UNROLL for (int chain = 0; chain < kChains; ++chain) kept[chain] = sums[chain];
  asm volatile("" : : "r"(kept) : "memory");
  return rounds * kChains;
}

}  // namespace

// Each returns how many multiply-adds it did.
extern "C" int64_t spin_float32(int64_t rounds) {
  return kLanes<float> * spin<Vec<float>>(rounds, splat(0.5f), MultiplyAdd{});
}
extern "C" int64_t spin_int16(int64_t rounds) {
  auto step = [](PairSums sum, Ints a, Ints b) { return add_pair_products(sum, a, b); };
  return 2 * kInts * spin<PairSums>(rounds, splat(int32_t{1}), step);
}
