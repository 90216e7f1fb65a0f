// The two vector types. Both have kLanes lanes, so that one Mask serves either.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

// A loop must hold no call, which would force its operands out of their registers. ML_LOOP marks
// the functions that hold loops, and ML_INLINE and ML_INLINED the functions and lambdas that those
// use. GCC is twice as quick to inline from the top than level by level, and Clang cannot.
#ifdef __clang__
#define ML_LOOP [[gnu::noinline]]
#define ML_INLINE [[gnu::always_inline]] inline
#define ML_INLINED __attribute__((always_inline))
#else
#define ML_LOOP [[gnu::noinline, gnu::flatten]]
#define ML_INLINE inline
#define ML_INLINED
#endif
#define ML_LIKELY(condition) __builtin_expect(static_cast<long>(condition), 1)
#define ML_UNLIKELY(condition) __builtin_expect(static_cast<long>(condition), 0)

namespace ml {

#ifdef __AVX512F__
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr int kHalfLanes = kLanes / 2;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

using FloatRegister = float __attribute__((vector_size(4 * kLanes)));
using DoubleRegister = double __attribute__((vector_size(4 * kLanes)));
using IntRegister = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits16 = uint16_t __attribute__((vector_size(2 * kLanes)));
using Bits32 = uint32_t __attribute__((vector_size(4 * kLanes)));
using Bits64 = uint64_t __attribute__((vector_size(4 * kLanes)));

template <class To>
ML_INLINE To read(const void* from) {
  To to;
  std::memcpy(&to, from, sizeof to);
  return to;
}

template <class To, class From>
ML_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  return read<To>(&from);
}

struct Floats {
  using Scalar = float;
  using Bits = Bits32;
  FloatRegister all;

  Floats() = default;
  ML_INLINE Floats(FloatRegister lanes) : all(lanes) {}
  ML_INLINE Floats(double value) : all(static_cast<float>(value) - FloatRegister{}) {}
  template <class Function>
  ML_INLINE Floats each(Function function) const {
    return function(all);
  }
};

struct Doubles {
  using Scalar = double;
  using Bits = Bits64;
  DoubleRegister low, high;

  Doubles() = default;
  ML_INLINE Doubles(DoubleRegister first, DoubleRegister second) : low(first), high(second) {}
  ML_INLINE Doubles(double value) : low(value - DoubleRegister{}), high(low) {}
  template <class Function>
  ML_INLINE Doubles each(Function function) const {
    return {function(low), function(high)};
  }
};

template <class V>
constexpr bool kIsDouble = std::is_same_v<V, Doubles>;

ML_INLINE Floats operator+(Floats a, Floats b) { return a.all + b.all; }
ML_INLINE Floats operator-(Floats a, Floats b) { return a.all - b.all; }
ML_INLINE Floats operator*(Floats a, Floats b) { return a.all * b.all; }
ML_INLINE Floats operator/(Floats a, Floats b) { return a.all / b.all; }
ML_INLINE Floats operator-(Floats a) { return -a.all; }
ML_INLINE Doubles operator+(Doubles a, Doubles b) { return {a.low + b.low, a.high + b.high}; }
ML_INLINE Doubles operator-(Doubles a, Doubles b) { return {a.low - b.low, a.high - b.high}; }
ML_INLINE Doubles operator*(Doubles a, Doubles b) { return {a.low * b.low, a.high * b.high}; }
ML_INLINE Doubles operator/(Doubles a, Doubles b) { return {a.low / b.low, a.high / b.high}; }
ML_INLINE Doubles operator-(Doubles a) { return {-a.low, -a.high}; }

// Both give `b` if either is NaN.
ML_INLINE Floats max(Floats a, Floats b) { return a.all > b.all ? a.all : b.all; }
ML_INLINE Floats min(Floats a, Floats b) { return a.all < b.all ? a.all : b.all; }
ML_INLINE Doubles max(Doubles a, Doubles b) {
  return {a.low > b.low ? a.low : b.low, a.high > b.high ? a.high : b.high};
}
ML_INLINE Doubles min(Doubles a, Doubles b) {
  return {a.low < b.low ? a.low : b.low, a.high < b.high ? a.high : b.high};
}

// Applies `function` to the bit patterns of the lanes.
template <class V, class Function>
ML_INLINE V on_bits(V value, Function function) {
  return value.each([&](auto part) ML_INLINED {
    return bit_cast<decltype(part)>(function(bit_cast<typename V::Bits>(part)));
  });
}

ML_INLINE Floats abs(Floats a) {
  return on_bits(a, [](Bits32 bits) ML_INLINED { return bits & 0x7fffffffU; });
}
ML_INLINE Doubles abs(Doubles a) {
  return on_bits(a, [](Bits64 bits) ML_INLINED { return bits & 0x7fffffffffffffffU; });
}

template <int kDistance, class Register, int... kLane>
ML_INLINE Register swap_within(Register part, std::integer_sequence<int, kLane...> /*lanes*/) {
  return Register{part[kLane ^ kDistance]...};
}

// Exchanges each lane with the one whose number differs in the bit kDistance.
template <int kDistance>
ML_INLINE Floats swap_lanes(Floats a) {
  return swap_within<kDistance>(a.all, std::make_integer_sequence<int, kLanes>{});
}
template <int kDistance>
ML_INLINE Doubles swap_lanes(Doubles a) {
  if constexpr (kDistance == kHalfLanes) {
    return {a.high, a.low};
  } else {
    return a.each([](DoubleRegister part) ML_INLINED {
      return swap_within<kDistance>(part, std::make_integer_sequence<int, kHalfLanes>{});
    });
  }
}

template <class Register, int... kLane>
ML_INLINE Register count_up(std::integer_sequence<int, kLane...> /*lanes*/) {
  return Register{kLane...};
}

ML_INLINE Doubles lane_numbers() {
  const auto low = count_up<DoubleRegister>(std::make_integer_sequence<int, kHalfLanes>{});
  return {low, low + kHalfLanes};
}

}  // namespace ml
