// One call of a kernel: the plan that plan.py packed, and the tensors' addresses.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>

#include "streams.h"

namespace ml {

// The operands' places. What kOther, kExtra and the statistics hold is up to each kernel.
enum Slot : uint8_t {
  kX,
  kMask,
  kWeights,
  kOther,
  kExtra,
  kGrad,
  kOut,
  kStatistic1,
  kStatistic2,
  kStatistic3,
  kSlots,
};

constexpr int kMaxAxes = 8;
constexpr int kOptions = 4;
constexpr int64_t kOrderedPiece = 4096;  // the most positions that an ordered sum adds in one go

using Addresses = std::array<char*, kSlots>;

struct Axis {
  int64_t size;
  int64_t step[kSlots];  // in bytes, and 0 where an operand broadcasts
};

ML_INLINE void advance(Addresses& at, const Axis& axis, int64_t count) {
#pragma GCC unroll 10
  for (int slot = 0; slot < kSlots; ++slot) at[slot] += count * axis.step[slot];
}

// Several axes that count as one, the last the fastest. There is at least one.
struct Axes {
  int64_t rank, size;
  Axis axis[kMaxAxes];

  const Axis& last() const { return axis[rank - 1]; }
  [[gnu::noinline]] Addresses find(Addresses at, int64_t index) const {
    for (int64_t a = rank - 1; a > 0; --a) {
      advance(at, axis[a], index % axis[a].size);
      index /= axis[a].size;
    }
    advance(at, axis[0], index);
    return at;
  }
};

// A tensor as [kept, planes, lines, columns]. Vectors run along the columns. Planes and lines are
// reduced, and the columns may be. plan.py fills the fields by the names that module.cpp lists.
struct Plan {
  int64_t kernel;
  int64_t is_double;
  int64_t reduces_columns;
  int64_t by_rank;       // whether the order of a sum counts included positions only
  int64_t has_segments;  // the last kept axis, among which kOther shares the lines out
  int64_t is_plain;  // whether x, and kGrad and kOut if they have its shape, are float32 in a row
  int64_t out_bytes;
  int64_t piece_planes, piece_lines, piece_columns;
  int64_t dtype[kSlots];
  Axis lines, columns;
  Axes kept, planes;
};

// Bad values that a kernel met. launch.py turns them into errors.
enum Fault : uint8_t { kNoFault, kBadMask, kNegativeWeight, kBadIndex };

struct Job {
  const Plan& plan;
  Addresses start{};
  std::array<Stream, kSlots> streams{};  // along the columns
  Stream mask_over_lines{};
  double numbers[kOptions] = {};
  int threads = 1;
  bool by_rank, is_plain;
  std::atomic<Fault>& fault;

  Job(const Plan& packed, std::atomic<Fault>& report)
      : plan(packed), by_rank(plan.by_rank != 0), is_plain(plan.is_plain != 0), fault(report) {
    for (int slot = 0; slot < kSlots; ++slot) {
      streams[slot] = Stream::of(static_cast<Dtype>(plan.dtype[slot]), plan.columns.step[slot]);
    }
    mask_over_lines = Stream::of(streams[kMask].dtype, plan.lines.step[kMask]);
  }

  template <class Options>
  ML_INLINE Options options() const {
    static_assert(sizeof(Options) <= sizeof numbers);
    return read<Options>(numbers);
  }
  bool has(Slot slot) const { return streams[slot].dtype != Dtype::kAbsent; }
  bool masks_whole_lines() const { return streams[kMask].step == 0; }
  ML_INLINE void report_if(Mask is_bad, Fault kind) const {
    if (ML_UNLIKELY(any(is_bad))) fault.store(kind, std::memory_order_relaxed);
  }
};

template <class V>
ML_INLINE Mask checked_mask(const Job& job, V values, Span span) {
  const Mask included = (values != V(0)) & span.mask;
  job.report_if(included & (values != V(1)), kBadMask);
  return included;
}

ML_LOOP inline Mask gather_mask(const Job& job, const char* at, int64_t step, int count) {
  const Stream stream = Stream::of(job.streams[kMask].dtype, step);
  const Span span(count);
  if (stream.dtype == Dtype::kFloat64) {
    return checked_mask(job, load<Doubles>(at, stream, span), span);
  }
  return checked_mask(job, load<Floats>(at, stream, span), span);
}

// Any byte but 0 is a true bool. Other dtypes must hold 0 or 1.
ML_INLINE Mask load_mask(const Job& job, const char* at, Stream stream, Span span) {
  if (ML_LIKELY(stream.access == Access::kBool)) return load_bools(at, span);
  if (ML_LIKELY(stream.access == Access::kFloat32)) {
    return checked_mask(job, load_floats(at, span), span);
  }
  return gather_mask(job, at, stream.step, span.count);
}

// Whether one entry of the mask includes.
ML_INLINE bool includes(const Job& job, const char* at) {
  if (job.streams[kMask].dtype == Dtype::kBool) return *at != 0;
  return any(gather_mask(job, at, 0, 1));
}

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
  ML_INLINE Span span_at(int64_t at) const {
    return Span(static_cast<int>(std::min<int64_t>(kLanes, end - at)));
  }
};

ML_INLINE int64_t divide_up(int64_t count, int64_t size) { return (count + size - 1) / size; }

}  // namespace ml
