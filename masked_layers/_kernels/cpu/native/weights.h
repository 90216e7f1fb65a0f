// The weight of each entry and of each slice, with or without kWeights.
#pragma once

#include "exp_log.h"
#include "states.h"
#include "traversal/group.h"

namespace ml {

template <class G, class T>
using PerSlice = typename G::template PerSlice<T>;

// float64 weights are measured in a power of two for each slice, which brings the largest just
// below 1, so that no sum or product of theirs overflows or underflows. Narrower ones cannot.
template <class G>
class Weights {
  using V = typename G::Vector;

 public:
  ML_INLINE explicit Weights(const G& group, bool may_scale = true)
      : are_given_(group.job.has(kWeights)), are_scaled_(kIsDouble<V> && are_given_ && may_scale) {
    if constexpr (kIsDouble<V>) {
      for (int v = 0; v < group.vectors(); ++v) scale_[v] = 1;
      if (!are_scaled_) return;
      const auto largest = group.template reduce<Largest<V>>(
          [](Largest<V>& state, const auto& e) ML_INLINED { state.merge({e.keep(e[kWeights])}); });
      for (int v = 0; v < group.vectors(); ++v) {
        const V normal = min(max(largest[v].value, V(0x1p-1022)), V(0x1p1023));
        scale_[v] = V(0.5) / power_of_two_below(normal);
      }
    }
  }

  ML_INLINE bool are_given() const { return are_given_; }
  ML_INLINE Doubles scale(int vector) const {
    if constexpr (kIsDouble<V>) return scale_[vector];
    return 1;
  }

  // 0 where excluded.
  ML_INLINE Doubles given(const typename G::Item& e) const {
    const V weight = e.keep(e[kWeights]);
    e.job().report_if(weight < V(0), kNegativeWeight);
    return widen(weight) * scale(e.vector);
  }

  // Where nothing varies along the columns, one of them stands for all.
  ML_INLINE PerSlice<G, Doubles> totals(const G& group) const {
    const Job& job = group.job;
    const bool are_alike = job.masks_whole_lines() && job.streams[kWeights].step == 0;
    G read = group;
    if (are_alike) read.whole.columns.end = 1;
    const auto copies = static_cast<double>(G::kIsRun && are_alike ? group.whole.columns.end : 1);
    PerSlice<G, Doubles> result;
    const auto hand_over = [&](const auto& sums) ML_INLINED {
      for (int v = 0; v < group.vectors(); ++v) {
        result[v] = sums[are_alike ? 0 : v].value() * Doubles(copies);
      }
    };
    if (are_given_) {
      hand_over(read.template reduce<Total<V>>([this](Total<V>& total, const auto& e)
                                                   ML_INLINED { total.add(given(e)); }));
    } else {
      hand_over(read.template reduce<Count>([](Count& count, const auto& e) ML_INLINED {
        count.add(G::kIsRows ? Span(kLanes).mask : e.included);
      }));
    }
    return result;
  }

 private:
  bool are_given_, are_scaled_;
  std::array<Doubles, kIsDouble<V> ? G::kMaxVectors : 0> scale_;
};

// `value`, or exactly 0 in a slice without weight, whatever that includes.
ML_INLINE Doubles if_weighted(Doubles weight, Doubles value) {
  return select(weight == Doubles(0), Doubles(0), value);
}

}  // namespace ml
