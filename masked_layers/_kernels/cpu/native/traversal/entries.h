// What a kernel sees: one vector of entries, of every operand.
#pragma once

#include "../job.h"

namespace ml {

constexpr int64_t kColumnsAhead = 512;

// Calls visit(column, span) for each vector.
template <class Visit>
ML_INLINE void for_vectors(Range columns, const Visit& visit) {
  Span span(kLanes);
  int64_t column = columns.begin;
  int64_t last = columns.end - kLanes;
  while (true) {
    for (; column <= last; column += kLanes) visit(column, span);
    if (column >= columns.end) return;
    span = columns.span_at(column), last = column;  // once more, with no second copy of the loop
  }
}

// The operands within one plane. Loops work on a copy of their own, of which the compiler keeps
// the fields that they use in registers, where no store can touch them.
struct Plane {
  struct Operand {
    char* start;
    int64_t line_step;
    Stream stream;
  };
  const Job* job;
  Operand operands[kSlots];

  // `is_plain` spells a plain job's streams out, so that the compiler drops every other way to
  // load.
  ML_INLINE Plane(const Job& of, const Addresses& start, bool is_plain = false)
      : Plane(of, start, is_plain, std::make_integer_sequence<int, kSlots>{}) {}

 private:
  template <int... kSlot>
  ML_INLINE Plane(const Job& of, const Addresses& start, bool is_plain,
                  std::integer_sequence<int, kSlot...> /*all*/)
      : job(&of),
        operands{{start[kSlot], of.plan.lines.step[kSlot], stream_of<kSlot>(of, is_plain)}...} {}

  template <int kSlot>
  ML_INLINE static Stream stream_of(const Job& of, bool is_plain) {
    if (is_plain && (kSlot == kX || kSlot == kGrad || kSlot == kOut)) {
      return {sizeof(float), Dtype::kFloat32, Access::kFloat32};
    }
    return {of.streams[kSlot].step, of.streams[kSlot].dtype, of.streams[kSlot].access};
  }
};

// With kAllIncluded, lanes beyond the span belong to no slice, so nothing needs selecting.
template <class V, bool kAllIncluded>
struct Entries {
  const Plane& plane;
  int64_t line, column;
  int64_t later_line, later_column;  // what the loop will reach by the time memory has answered
  Span span;
  Mask included;
  int vector;  // which of the group's vectors of slices the entries belong to

  ML_INLINE const Job& job() const { return *plane.job; }
  ML_INLINE Stream stream(Slot slot) const {
    const Stream& own = plane.operands[slot].stream;
    return {own.step, own.dtype, own.access};
  }
  ML_INLINE char* address(Slot slot) const { return address(slot, line, column); }
  ML_INLINE char* address(Slot slot, int64_t at_line, int64_t at_column) const {
    const Plane::Operand& operand = plane.operands[slot];
    return operand.start + at_line * operand.line_step + at_column * operand.stream.step;
  }

  ML_INLINE V operator[](Slot slot) const { return load<V>(address(slot), stream(slot), span); }
  ML_INLINE Doubles wide(Slot slot) const {
    if (!kIsDouble<V> &&
        ML_LIKELY(stream(slot).access == Access::kFloat32 && span.count == kLanes)) {
      return load_widened(address(slot));
    }
    return widen((*this)[slot]);
  }
  // For operands that may hold more than V does.
  ML_INLINE Doubles exact(Slot slot) const {
    const Dtype dtype = stream(slot).dtype;
    if (dtype != Dtype::kFloat64 && dtype != Dtype::kInt64) return widen((*this)[slot]);
    return load<Doubles>(address(slot), stream(slot), span);
  }

  // For the first pass over an operand, which is not in the cache yet.
  ML_INLINE void look_ahead(Slot slot) const {
    __builtin_prefetch(address(slot, later_line, later_column));
  }
  ML_INLINE V fetch(Slot slot) const {
    look_ahead(slot);
    return (*this)[slot];
  }

  ML_INLINE void put(Slot slot, V value) const {
    ml::put(address(slot), stream(slot), span, value);
  }

  // A selection and never a product, since 0 * NaN is NaN.
  template <class W>
  ML_INLINE W keep(W value, double otherwise = 0) const {
    return kAllIncluded ? value : select(included, value, W(otherwise));
  }
};

// The included entries of x and the weights along one line, side by side, so that the lane which
// adds an entry does not depend on the padding before it.
template <class V>
class PackedLine {
 public:
  Job job;
  Addresses start{};
  Range columns{0, 0};

  ML_LOOP PackedLine(const Job& from, const Addresses& at, Range unpacked) : job(from) {
    for (const Slot slot : {kX, kWeights}) {
      if (!job.has(slot)) continue;
      Scalar* const packed = slot == kX ? values_ : weights_;
      columns.end = pack(from, at, slot, unpacked, packed);
      start[slot] = reinterpret_cast<char*>(packed);
      job.streams[slot] =
          Stream::of(kIsDouble<V> ? Dtype::kFloat64 : Dtype::kFloat32, sizeof(Scalar));
    }
    start[kMask] = included_;
    job.streams[kMask] = Stream::of(Dtype::kBool, 0);
    job.mask_over_lines = Stream::of(Dtype::kBool, 1);
    job.by_rank = false;
    job.is_plain = true;
  }

 private:
  using Scalar = typename V::Scalar;

  static int64_t pack(const Job& job, const Addresses& start, Slot slot, Range columns,
                      Scalar* packed) {
    const Stream source = job.streams[slot];
    const Stream mask = job.streams[kMask];
    const char* const values = start[slot];
    const char* const flags = start[kMask];
    int64_t count = 0;
    for_vectors(columns, [&](int64_t at, Span span) ML_INLINED {
      const Mask included = load_mask(job, flags + at * mask.step, mask, span);
      __builtin_prefetch(values + (at + kColumnsAhead) * source.step);
      store_packed(packed + count, included, load<V>(values + at * source.step, source, span));
      // Only a mask that another thread is changing could exceed the capacity.
      count = std::min(count + __builtin_popcount(bits_of(included)), kOrderedPiece);
    });
    return count;
  }

  char included_[1] = {1};
  Scalar values_[kOrderedPiece + kLanes], weights_[kOrderedPiece + kLanes];
};

}  // namespace ml
