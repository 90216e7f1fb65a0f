// Masks, conversions and partial loads where a mask is a vector of 0 and -1: with AVX2, and in
// the portable form, which the compiler turns into SSE2 or NEON.
#pragma once

#ifdef __AVX2__
#include <immintrin.h>
#endif

#include "vectors.h"

namespace ml {

using LongRegister = decltype(DoubleRegister{} < DoubleRegister{1});

struct Mask {
  IntRegister lanes;
};

ML_INLINE Mask operator&(Mask a, Mask b) { return {a.lanes & b.lanes}; }
ML_INLINE Mask operator|(Mask a, Mask b) { return {a.lanes | b.lanes}; }
ML_INLINE Mask operator~(Mask a) { return {~a.lanes}; }

ML_INLINE IntRegister count_where(Mask mask, IntRegister counts) { return counts - mask.lanes; }

// The first `count` lanes: those that lie within a tensor.
struct Span {
  int count;
  Mask mask;
  ML_INLINE explicit Span(int lanes)
      : count(lanes),
        mask{count_up<IntRegister>(std::make_integer_sequence<int, kLanes>{}) < lanes} {}
};

// Copies the first `count` lanes of a vector of type Whole. memcpy would be a call.
template <class Whole>
ML_INLINE void copy_lanes(void* to, const void* from, int count) {
  constexpr size_t kSize = sizeof(Whole) / kLanes;
  for (size_t lane = 0; lane < kLanes - 1; ++lane) {
    if (static_cast<int>(lane) < count) {
      std::memcpy(static_cast<char*>(to) + lane * kSize,
                  static_cast<const char*>(from) + lane * kSize, kSize);
    }
  }
}

// These two stand apart: inlined into every load and store, they would double the build's time.
template <class Whole>
[[gnu::noinline, gnu::pure]] Whole load_part(const char* at, int count) {
  Whole part{};
  copy_lanes<Whole>(&part, at, count);
  return part;
}

template <class Whole>
[[gnu::noinline]] void store_part(char* at, int count, Whole a) {
  copy_lanes<Whole>(at, &a, count);
}

// Loads give 0 beyond the span, and nothing touches the memory there.
template <class Whole>
ML_INLINE Whole load_lanes(const char* at, Span span) {
  return ML_LIKELY(span.count == kLanes) ? read<Whole>(at) : load_part<Whole>(at, span.count);
}

template <class Whole>
ML_INLINE void store(char* at, Span span, Whole a) {
  if (ML_LIKELY(span.count == kLanes)) {
    std::memcpy(at, &a, sizeof a);
  } else {
    store_part(at, span.count, a);
  }
}

#ifdef __AVX2__

ML_INLINE uint32_t bits_of(Mask mask) { return _mm256_movemask_ps(bit_cast<__m256>(mask.lanes)); }
ML_INLINE Mask join(LongRegister low, LongRegister high) {
  const __m256 mixed = _mm256_shuffle_ps(bit_cast<__m256>(low), bit_cast<__m256>(high), 0x88);
  return {bit_cast<IntRegister>(_mm256_permute4x64_pd(_mm256_castps_pd(mixed), 0xd8))};
}
template <int kHalf>
ML_INLINE LongRegister half_of(Mask mask) {
  const __m128i half = _mm256_extracti128_si256(bit_cast<__m256i>(mask.lanes), kHalf);
  return bit_cast<LongRegister>(_mm256_cvtepi32_epi64(half));
}

ML_INLINE Doubles widen(Floats a) {
  return {_mm256_cvtps_pd(_mm256_castps256_ps128(a.all)),
          _mm256_cvtps_pd(_mm256_extractf128_ps(a.all, 1))};
}
ML_INLINE Doubles widen(IntRegister a) {
  const auto whole = bit_cast<__m256i>(a);
  return {_mm256_cvtepi32_pd(_mm256_castsi256_si128(whole)),
          _mm256_cvtepi32_pd(_mm256_extracti128_si256(whole, 1))};
}
ML_INLINE Doubles load_widened(const char* at) {
  const auto* const floats = reinterpret_cast<const float*>(at);
  return {_mm256_cvtps_pd(_mm_loadu_ps(floats)),
          _mm256_cvtps_pd(_mm_loadu_ps(floats + kHalfLanes))};
}
ML_INLINE Floats narrow(Doubles a) {
  return _mm256_set_m128(_mm256_cvtpd_ps(a.high), _mm256_cvtpd_ps(a.low));
}

ML_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a.all, b.all, c.all);
}
ML_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) {
  return {_mm256_fmadd_pd(a.low, b.low, c.low), _mm256_fmadd_pd(a.high, b.high, c.high)};
}
ML_INLINE Doubles sqrt(Doubles a) { return {_mm256_sqrt_pd(a.low), _mm256_sqrt_pd(a.high)}; }

ML_INLINE Bits32 extend(Bits16 bits) {
  return bit_cast<Bits32>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(bits)));
}
ML_INLINE Floats from_float16(Bits16 bits) { return _mm256_cvtph_ps(bit_cast<__m128i>(bits)); }
ML_INLINE Bits16 to_float16(Floats a) {
  return bit_cast<Bits16>(_mm256_cvtps_ph(a.all, _MM_FROUND_TO_NEAREST_INT));
}

ML_INLINE Floats load_floats(const char* at, Span span) {
  return _mm256_maskload_ps(reinterpret_cast<const float*>(at), bit_cast<__m256i>(span.mask));
}
ML_INLINE Mask load_bools(const char* at, Span span) {
  const __m128i bytes = _mm_cvtsi64_si128(load_lanes<int64_t>(at, span));
  return {bit_cast<IntRegister>(_mm256_cvtepu8_epi32(bytes)) > 0};
}

// For each mask, the numbers of its lanes side by side, a byte each.
struct PackingTable {
  uint64_t lanes[256] = {};
  constexpr PackingTable() {
    for (unsigned bits = 0; bits < 256; ++bits) {
      for (int lane = kLanes - 1; lane >= 0; --lane) {
        if (((bits >> lane) & 1U) != 0) lanes[bits] = lanes[bits] << 8U | lane;
      }
    }
  }
};

ML_INLINE void store_packed(float* to, Mask mask, Floats a) {
  static constexpr PackingTable kTable;
  const __m128i bytes = _mm_cvtsi64_si128(static_cast<int64_t>(kTable.lanes[bits_of(mask)]));
  _mm256_storeu_ps(to, _mm256_permutevar8x32_ps(a.all, _mm256_cvtepu8_epi32(bytes)));
}

#else

ML_INLINE uint32_t bits_of(Mask mask) {
  const IntRegister bits = mask.lanes & IntRegister{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
}
ML_INLINE Mask join(LongRegister low, LongRegister high) {
  const auto first = bit_cast<IntRegister>(low);
  const auto second = bit_cast<IntRegister>(high);
  return {IntRegister{first[0], first[2], second[0], second[2]}};
}
template <int kHalf>
ML_INLINE LongRegister half_of(Mask mask) {
  const IntRegister m = mask.lanes;
  constexpr int kFirst = 2 * kHalf;
  return bit_cast<LongRegister>(IntRegister{m[kFirst], m[kFirst], m[kFirst + 1], m[kFirst + 1]});
}

using FourDoubles = double __attribute__((vector_size(sizeof(Doubles))));

template <class Register>
ML_INLINE Doubles widen_register(Register a) {
  const FourDoubles wide = __builtin_convertvector(a, FourDoubles);
  return {DoubleRegister{wide[0], wide[1]}, DoubleRegister{wide[2], wide[3]}};
}
ML_INLINE Doubles widen(Floats a) { return widen_register(a.all); }
ML_INLINE Doubles widen(IntRegister a) { return widen_register(a); }
ML_INLINE Doubles load_widened(const char* at) { return widen_register(read<FloatRegister>(at)); }
ML_INLINE Floats narrow(Doubles a) {
  const FourDoubles wide = {a.low[0], a.low[1], a.high[0], a.high[1]};
  return __builtin_convertvector(wide, FloatRegister);
}

ML_INLINE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
ML_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) { return a * b + c; }
ML_INLINE Doubles sqrt(Doubles a) {
  return a.each([](DoubleRegister part) ML_INLINED {
    return DoubleRegister{__builtin_sqrt(part[0]), __builtin_sqrt(part[1])};
  });
}

ML_INLINE Bits32 extend(Bits16 bits) { return __builtin_convertvector(bits, Bits32); }

// float16 has 13 fewer bits of mantissa than float32, and an exponent bias that is 112 lower.
ML_INLINE Floats from_float16(Bits16 half) {
  const Bits32 bits = extend(half);
  const Bits32 size = bits & 0x7fffU;
  const Bits32 normal = (size << 13U) + (112U << 23U);
  const FloatRegister tiny =
      __builtin_convertvector(bit_cast<IntRegister>(size), FloatRegister) * 0x1p-24F;
  const Bits32 finite = size < 0x400U ? bit_cast<Bits32>(tiny) : normal;
  const Bits32 result = size < 0x7c00U ? finite : normal | 0x7f800000U;
  return bit_cast<FloatRegister>(result | (bits & 0x8000U) << 16U);
}
ML_INLINE Bits16 to_float16(Floats a) {
  const auto bits = bit_cast<Bits32>(a.all);
  const Bits32 size = bits & 0x7fffffffU;
  const Bits32 normal = (size - (112U << 23U) + 0xfffU + (size >> 13U & 1U)) >> 13U;
  // Beside 0.5, float32 has the spacing of float16's subnormal numbers.
  const Bits32 tiny = bit_cast<Bits32>(abs(a).all + 0.5F) - bit_cast<uint32_t>(0.5F);
  const Bits32 special = size > 0x7f800000U ? Bits32{} + 0x7e00U : Bits32{} + 0x7c00U;
  const Bits32 finite = size < (113U << 23U) ? tiny : normal;
  const Bits32 result = size < (143U << 23U) ? finite : special;
  return __builtin_convertvector(result | (bits >> 16U & 0x8000U), Bits16);
}

ML_INLINE Floats load_floats(const char* at, Span span) {
  return load_lanes<FloatRegister>(at, span);
}
ML_INLINE Mask load_bools(const char* at, Span span) {
  constexpr uint8_t kBytes[kLanes][4] = {{255}, {0, 255}, {0, 0, 255}, {0, 0, 0, 255}};
  return {(read<Bits32>(kBytes) & load_lanes<uint32_t>(at, span)) != 0};
}

#endif

ML_INLINE Doubles load_doubles(const char* at, Span span) { return load_lanes<Doubles>(at, span); }
ML_INLINE Bits16 load_halves(const char* at, Span span) { return load_lanes<Bits16>(at, span); }

// Writes the chosen lanes side by side, and may overwrite up to kLanes values.
template <class V>
ML_INLINE void store_packed(typename V::Scalar* to, Mask mask, V a) {
  typename V::Scalar values[kLanes];
  std::memcpy(values, &a, sizeof a);
  for (int lane = 0; lane < kLanes; ++lane) {
    *to = values[lane];
    to -= mask.lanes[lane];
  }
}

ML_INLINE Mask operator<(Floats a, Floats b) { return {a.all < b.all}; }
ML_INLINE Mask operator==(Floats a, Floats b) { return {a.all == b.all}; }
ML_INLINE Mask operator!=(Floats a, Floats b) { return {a.all != b.all}; }
ML_INLINE Mask operator<(Doubles a, Doubles b) { return join(a.low < b.low, a.high < b.high); }
ML_INLINE Mask operator==(Doubles a, Doubles b) { return join(a.low == b.low, a.high == b.high); }
ML_INLINE Mask operator!=(Doubles a, Doubles b) { return ~(a == b); }

template <class Chosen, class Register>
ML_INLINE Register blend(Chosen chosen, Register yes, Register no) {
  return bit_cast<Register>((bit_cast<Chosen>(yes) & chosen) | (bit_cast<Chosen>(no) & ~chosen));
}
ML_INLINE Floats select(Mask mask, Floats yes, Floats no) {
  return blend(mask.lanes, yes.all, no.all);
}
ML_INLINE Doubles select(Mask mask, Doubles yes, Doubles no) {
  return {blend(half_of<0>(mask), yes.low, no.low), blend(half_of<1>(mask), yes.high, no.high)};
}

}  // namespace ml
