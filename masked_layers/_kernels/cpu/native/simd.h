// Vector arithmetic for the instruction set that is being compiled.
#pragma once

#ifdef __AVX512F__
#include "simd_avx512.h"
#else
#include "simd_generic.h"
#endif

namespace ml {

ML_INLINE bool any(Mask mask) { return bits_of(mask) != 0; }
ML_INLINE Doubles widen(Doubles a) { return a; }

template <class V>
ML_INLINE Mask is_nan(V a) {
  return a != a;
}

template <class To, class From>
ML_INLINE To convert(From a) {
  if constexpr (std::is_same_v<To, From>) {
    return a;
  } else if constexpr (kIsDouble<To>) {
    return widen(a);
  } else {
    return narrow(a);
  }
}

ML_INLINE Floats from_bfloat16(Bits16 bits) { return bit_cast<FloatRegister>(extend(bits) << 16U); }
ML_INLINE Bits16 to_bfloat16(Floats a) {
  const Floats nan = std::numeric_limits<double>::quiet_NaN();  // whose rounding cannot carry
  const auto bits = bit_cast<Bits32>(select(is_nan(a), nan, a).all);
  return __builtin_convertvector((bits + 0x7fffU + (bits >> 16U & 1U)) >> 16U, Bits16);
}

}  // namespace ml
