// Masks, conversions and partial loads with AVX-512, which has registers for masks.
#pragma once

#include <immintrin.h>

#include "vectors.h"

namespace ml {

struct Mask {
  __mmask16 lanes;
  ML_INLINE __mmask8 low() const { return static_cast<__mmask8>(lanes); }
  ML_INLINE __mmask8 high() const { return static_cast<__mmask8>(_kshiftri_mask16(lanes, 8)); }
};

ML_INLINE Mask operator&(Mask a, Mask b) { return {_kand_mask16(a.lanes, b.lanes)}; }
ML_INLINE Mask operator|(Mask a, Mask b) { return {_kor_mask16(a.lanes, b.lanes)}; }
ML_INLINE Mask operator~(Mask a) { return {_knot_mask16(a.lanes)}; }
ML_INLINE uint32_t bits_of(Mask mask) { return mask.lanes; }

// The first `count` lanes: those that lie within a tensor.
struct Span {
  int count;
  Mask mask;
  ML_INLINE explicit Span(int lanes)
      : count(lanes), mask{static_cast<__mmask16>((1U << lanes) - 1)} {}
};

template <int kPredicate>
ML_INLINE Mask compare(Doubles a, Doubles b) {
  return {_mm512_kunpackb(_mm512_cmp_pd_mask(a.high, b.high, kPredicate),
                          _mm512_cmp_pd_mask(a.low, b.low, kPredicate))};
}
ML_INLINE Mask operator<(Floats a, Floats b) {
  return {_mm512_cmp_ps_mask(a.all, b.all, _CMP_LT_OQ)};
}
ML_INLINE Mask operator==(Floats a, Floats b) {
  return {_mm512_cmp_ps_mask(a.all, b.all, _CMP_EQ_OQ)};
}
ML_INLINE Mask operator!=(Floats a, Floats b) {
  return {_mm512_cmp_ps_mask(a.all, b.all, _CMP_NEQ_UQ)};
}
ML_INLINE Mask operator<(Doubles a, Doubles b) { return compare<_CMP_LT_OQ>(a, b); }
ML_INLINE Mask operator==(Doubles a, Doubles b) { return compare<_CMP_EQ_OQ>(a, b); }
ML_INLINE Mask operator!=(Doubles a, Doubles b) { return compare<_CMP_NEQ_UQ>(a, b); }

ML_INLINE IntRegister count_where(Mask mask, IntRegister counts) {
  const auto before = bit_cast<__m512i>(counts);
  return bit_cast<IntRegister>(
      _mm512_mask_add_epi32(before, mask.lanes, before, _mm512_set1_epi32(1)));
}

ML_INLINE Floats select(Mask mask, Floats yes, Floats no) {
  return _mm512_mask_blend_ps(mask.lanes, no.all, yes.all);
}
ML_INLINE Doubles select(Mask mask, Doubles yes, Doubles no) {
  return {_mm512_mask_blend_pd(mask.low(), no.low, yes.low),
          _mm512_mask_blend_pd(mask.high(), no.high, yes.high)};
}

// The forms with a mask of all lanes compile to the plain instructions. The plain intrinsics
// start from an undefined register, which GCC 12 warns of.
constexpr __mmask8 kEight = 0xff;
constexpr __mmask16 kSixteen = 0xffff;

ML_INLINE Doubles widen(Floats a) {
  return {_mm512_maskz_cvtps_pd(kEight, _mm512_maskz_extractf32x8_ps(kEight, a.all, 0)),
          _mm512_maskz_cvtps_pd(kEight, _mm512_maskz_extractf32x8_ps(kEight, a.all, 1))};
}
ML_INLINE Doubles load_widened(const char* at) {
  const auto* const floats = reinterpret_cast<const float*>(at);
  return {_mm512_maskz_cvtps_pd(kEight, _mm256_loadu_ps(floats)),
          _mm512_maskz_cvtps_pd(kEight, _mm256_loadu_ps(floats + kHalfLanes))};
}
ML_INLINE Floats narrow(Doubles a) {
  return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_maskz_cvtpd_ps(kEight, a.low)),
                            _mm512_maskz_cvtpd_ps(kEight, a.high), 1);
}

ML_INLINE Doubles widen(IntRegister a) {
  const auto whole = bit_cast<__m512i>(a);
  return {_mm512_maskz_cvtepi32_pd(kEight, _mm512_maskz_extracti32x8_epi32(kEight, whole, 0)),
          _mm512_maskz_cvtepi32_pd(kEight, _mm512_maskz_extracti32x8_epi32(kEight, whole, 1))};
}

ML_INLINE Floats multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a.all, b.all, c.all);
}
ML_INLINE Doubles multiply_add(Doubles a, Doubles b, Doubles c) {
  return {_mm512_fmadd_pd(a.low, b.low, c.low), _mm512_fmadd_pd(a.high, b.high, c.high)};
}
ML_INLINE Doubles sqrt(Doubles a) {
  return {_mm512_maskz_sqrt_pd(kEight, a.low), _mm512_maskz_sqrt_pd(kEight, a.high)};
}

ML_INLINE Bits32 extend(Bits16 bits) {
  return bit_cast<Bits32>(_mm512_maskz_cvtepu16_epi32(kSixteen, bit_cast<__m256i>(bits)));
}
ML_INLINE Floats from_float16(Bits16 bits) {
  return _mm512_maskz_cvtph_ps(kSixteen, bit_cast<__m256i>(bits));
}
ML_INLINE Bits16 to_float16(Floats a) {
  return bit_cast<Bits16>(_mm512_maskz_cvtps_ph(kSixteen, a.all, _MM_FROUND_TO_NEAREST_INT));
}

// Loads give 0 beyond the span, and nothing touches the memory there.
ML_INLINE Floats load_floats(const char* at, Span span) {
  return _mm512_maskz_loadu_ps(span.mask.lanes, at);
}
ML_INLINE Doubles load_doubles(const char* at, Span span) {
  return {_mm512_maskz_loadu_pd(span.mask.low(), at),
          _mm512_maskz_loadu_pd(span.mask.high(), at + sizeof(DoubleRegister))};
}
ML_INLINE Bits16 load_halves(const char* at, Span span) {
  return bit_cast<Bits16>(_mm256_maskz_loadu_epi16(span.mask.lanes, at));
}
ML_INLINE Mask load_bools(const char* at, Span span) {
  const __m128i bytes = _mm_maskz_loadu_epi8(span.mask.lanes, at);
  return {_mm_test_epi8_mask(bytes, bytes)};
}

ML_INLINE void store(char* at, Span span, Floats a) {
  _mm512_mask_storeu_ps(at, span.mask.lanes, a.all);
}
ML_INLINE void store(char* at, Span span, Doubles a) {
  _mm512_mask_storeu_pd(at, span.mask.low(), a.low);
  _mm512_mask_storeu_pd(at + sizeof(DoubleRegister), span.mask.high(), a.high);
}
ML_INLINE void store(char* at, Span span, Bits16 a) {
  _mm256_mask_storeu_epi16(at, span.mask.lanes, bit_cast<__m256i>(a));
}

// Writes the chosen lanes side by side, and may overwrite up to kLanes values.
ML_INLINE void store_packed(float* to, Mask mask, Floats a) {
  _mm512_storeu_ps(to, _mm512_maskz_compress_ps(mask.lanes, a.all));
}
ML_INLINE void store_packed(double* to, Mask mask, Doubles a) {
  _mm512_storeu_pd(to, _mm512_maskz_compress_pd(mask.low(), a.low));
  _mm512_storeu_pd(to + __builtin_popcount(mask.low()),
                   _mm512_maskz_compress_pd(mask.high(), a.high));
}

}  // namespace ml
