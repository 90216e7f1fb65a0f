// What reductions accumulate. A state has `empty`, `merge`, and `each` for moving its lanes.
#pragma once

#include "simd.h"

namespace ml {

// A sum of values that were at most float32. In float64 it neither drifts nor overflows.
template <class V>
struct Total {
  Doubles sum;

  ML_INLINE static Total empty() { return {0}; }
  ML_INLINE void add(Doubles term) { sum = sum + term; }
  ML_INLINE void merge(const Total& other) { add(other.sum); }
  ML_INLINE Doubles value() const { return sum; }
  ML_INLINE Doubles over(Doubles divisor) const { return sum / divisor; }
  template <class Function>
  ML_INLINE Total each(Function function) const {
    return {function(sum)};
  }
};

// A sum of float64 values. It keeps what rounding lost, and a shrunken copy for when the sum
// overflows on the way.
template <>
struct Total<Doubles> {
  static constexpr double kShrink = 0x1p-64;
  Doubles sum, lost, shrunk;

  ML_INLINE static Total empty() { return {0, 0, 0}; }
  ML_INLINE void add(Doubles term) { merge({term, -0.0, term * Doubles(kShrink)}); }
  ML_INLINE void merge(const Total& other) {
    const Doubles rounded = sum + other.sum;
    const Doubles taken = rounded - sum;
    lost = (lost + other.lost) + ((sum - (rounded - taken)) + (other.sum - taken));
    sum = rounded;
    shrunk = shrunk + other.shrunk;
  }
  ML_INLINE Doubles value() const { return over(1); }
  ML_INLINE Doubles over(Doubles divisor) const {
    const Doubles exact = sum + lost;
    const Mask fits = abs(exact) < Doubles(kInfinity);
    return select(fits, exact, shrunk) / divisor * select(fits, Doubles(1), Doubles(1 / kShrink));
  }
  template <class Function>
  ML_INLINE Total each(Function function) const {
    return {function(sum), function(lost), function(shrunk)};
  }
};

// How many entries were included. plan.py sends no slice with more than this can hold.
struct Count {
  IntRegister lanes;

  ML_INLINE static Count empty() { return {IntRegister{0}}; }
  ML_INLINE void add(Mask included) { lanes = count_where(included, lanes); }
  ML_INLINE void merge(const Count& other) { lanes += other.lanes; }
  ML_INLINE Doubles value() const { return widen(lanes); }
  template <class Function>
  ML_INLINE Count each(Function function) const {
    return {bit_cast<IntRegister>(function(bit_cast<Floats>(lanes)))};
  }
};

// The largest value that is not NaN, or -inf.
template <class V>
struct Largest {
  V value;

  ML_INLINE static Largest empty() { return {-kInfinity}; }
  ML_INLINE void merge(const Largest& other) { value = max(other.value, value); }
  template <class Function>
  ML_INLINE Largest each(Function function) const {
    return {function(value)};
  }
};

// The largest value, which a NaN wins, and whether there was any.
template <class V>
struct Peak {
  Largest<V> largest;
  V seen;  // 0 for nothing, and NaN once one was added

  ML_INLINE static Peak empty() { return {Largest<V>::empty(), 0}; }
  template <class Entries>
  ML_INLINE void add(const Entries& entries, V x) {
    merge({{entries.keep(x, -kInfinity)}, entries.keep(select(is_nan(x), x, V(1)))});
  }
  ML_INLINE void merge(const Peak& other) {
    largest.merge(other.largest);
    seen = seen + other.seen;
  }
  ML_INLINE V value() const { return select(is_nan(seen), seen, largest.value); }
  ML_INLINE Mask is_empty() const { return seen == V(0); }
  template <class Function>
  ML_INLINE Peak each(Function function) const {
    return {largest.each(function), function(seen)};
  }
};

template <class First, class Second = First>
struct Both {
  First first;
  Second second;

  ML_INLINE static Both empty() { return {First::empty(), Second::empty()}; }
  ML_INLINE void merge(const Both& other) {
    first.merge(other.first);
    second.merge(other.second);
  }
  template <class Function>
  ML_INLINE Both each(Function function) const {
    return {first.each(function), second.each(function)};
  }
};

}  // namespace ml
