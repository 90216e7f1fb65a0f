// Exponentials and logarithms of vectors, to the precision of V, on the ranges that kernels need.
#pragma once

#include "simd.h"

namespace ml {

constexpr double kLn2 = 0.693147180559945309417;

// The sum of x^k / k! from k = kPower up, divided by x^kPower.
template <int kPower, int kLast, class V>
ML_INLINE V exp_series(V x, double factorial = 1) {
  if constexpr (kPower == kLast) {
    return 1 / factorial;
  } else {
    return multiply_add(exp_series<kPower + 1, kLast>(x, factorial * (kPower + 1)), x,
                        V(1 / factorial));
  }
}

// For x <= 0. With x = n ln 2 + r, it is 2^n times a short series in r.
template <class V>
ML_INLINE V exp(V x) {
  // Adding this rounds to an integer, and leaves the biased exponent of 2^(n + 64) in the low
  // bits. The 64 keep that power a normal number when the result is subnormal.
  constexpr double kShift = kIsDouble<V> ? 0x1.8p52 + 1023 + 64 : 0x1.8p23 + 127 + 64;
  // ln 2 in two parts, the first so short that its product with n is exact.
  constexpr double kHead = kIsDouble<V> ? 0x1.62e42feep-1 : 0x1.62e4p-1;
  constexpr double kTail = kIsDouble<V> ? 1.90821492927058770002e-10 : kLn2 - kHead;
  x = max(V(kIsDouble<V> ? -750 : -110), x);
  const V shifted = multiply_add(x, V(1 / kLn2), V(kShift));
  const V n = shifted - V(kShift);
  const V r = multiply_add(n, V(-kTail), multiply_add(n, V(-kHead), x));
  const V power =
      on_bits(shifted, [](auto bits) ML_INLINED { return bits << (kIsDouble<V> ? 52U : 23U); });
  constexpr int kTerms = kIsDouble<V> ? 13 : 7;
  return exp_series<0, kTerms>(r, 0x1p64) * power;
}

// The sum of square^k / (2k + 1) from k = kPower up, divided by square^kPower.
template <int kPower, int kLast, class V>
ML_INLINE V atanh_series(V square) {
  const V term = 1.0 / (2 * kPower + 1);
  if constexpr (kPower == kLast) {
    return term;
  } else {
    return multiply_add(atanh_series<kPower + 1, kLast>(square), square, term);
  }
}

// For 0 <= x <= 1, as 2 atanh(x / (2 + x)).
template <class V>
ML_INLINE V log1p(V x) {
  constexpr int kTerms = kIsDouble<V> ? 16 : 6;
  const V ratio = x / (x + V(2));
  // The floor keeps the square from going subnormal, which is slow, and changes no result.
  const V floored = max(V(0x1p-40), ratio);
  return (ratio + ratio) * atanh_series<0, kTerms>(floored * floored);
}

// The largest power of two that is at most x, for a positive normal number.
ML_INLINE Doubles power_of_two_below(Doubles x) {
  return on_bits(x, [](Bits64 bits) ML_INLINED { return bits & 0x7ff0000000000000U; });
}

// For x >= 1 or NaN.
template <class V>
ML_INLINE Doubles log(Doubles x) {
  const auto exponent_in_mantissa = [](Bits64 bits)
                                        ML_INLINED { return bits >> 52U | 0x4330000000000000U; };
  const auto in_one_to_two = [](Bits64 bits)
                                 ML_INLINED { return bits << 12U >> 12U | 0x3ff0000000000000U; };
  const Doubles exponent = on_bits(x, exponent_in_mantissa) - Doubles(0x1p52 + 1023);
  const Doubles rest = widen(log1p(convert<V>(on_bits(x, in_one_to_two) - Doubles(1))));
  return select(is_nan(x), x, multiply_add(exponent, Doubles(kLn2), rest));
}

}  // namespace ml
