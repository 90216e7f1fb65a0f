// Each slice's mean and variance.
#pragma once

#include "sum.h"

namespace ml {

// Two passes: the mean, and then the deviations from it.
template <class G>
class Moments {
  using V = typename G::Vector;

 public:
  struct Slice {
    Doubles weight, mean;
    Doubles offset;   // what rounding took from a float64 mean
    Doubles squares;  // the weighted sum of squared deviations
    Doubles divisor;  // of the squares: infinite where there are too few entries
    ML_INLINE Doubles variance() const { return if_weighted(weight, squares / divisor); }
  };

  const Weights<G> weights;

  ML_INLINE Moments(const G& group, Doubles correction, bool needs_squares) : weights(group) {
    with_totals<Identity>(group, weights, [&](int v, const auto& total, Doubles weight) ML_INLINED {
      slices_[v] = {weight, if_weighted(weight, total.over(weight)), 0, 0,
                    usable(weight - correction)};
    });
    if (kIsDouble<V> || weights.are_given()) {
      add_exact_squares(group, correction);
    } else if constexpr (!kIsDouble<V>) {
      if (!needs_squares) return;
      const auto sums =
          group.template reduce<Total<V>>([this](Total<V>& total, const auto& e) ML_INLINED {
            const Doubles from_mean = e.keep(deviation(e));
            total.sum = multiply_add(from_mean, from_mean, total.sum);
          });
      for (int v = 0; v < group.vectors(); ++v) slices_[v].squares = sums[v].value();
    }
  }

  ML_INLINE const Slice& operator[](int vector) const { return slices_[vector]; }
  ML_INLINE Doubles deviation(const typename G::Item& e) const {
    const Doubles from_mean = e.wide(kX) - slices_[e.vector].mean;
    return kIsDouble<V> ? from_mean - slices_[e.vector].offset : from_mean;
  }

 private:
  ML_INLINE static Doubles usable(Doubles divisor) {
    return select((Doubles(0) < divisor) | is_nan(divisor), divisor, Doubles(kInfinity));
  }

  // With weights, or where the mean has no more digits than the values.
  ML_INLINE void add_exact_squares(const G& group, Doubles correction) {
    using State = Both<Both<Total<V>>>;
    const auto sums = group.template reduce<State>([this](State& state, const auto& e) ML_INLINED {
      const Doubles from_mean = e.keep(e.wide(kX) - slices_[e.vector].mean);
      Doubles weighted = from_mean;
      if (weights.are_given()) {
        const Doubles weight = weights.given(e);
        weighted = weighted * weight;
        const Doubles all = slices_[e.vector].weight;
        const Doubles minor = select(weight < Doubles(0.75) * all, weight, Doubles(0));
        state.second.first.add(minor);
        state.second.second.add(minor * (all - minor));
      }
      state.first.first.add(weighted * from_mean);
      if constexpr (kIsDouble<V>) state.first.second.add(weighted);
    });
    for (int v = 0; v < group.vectors(); ++v) {
      Slice& slice = slices_[v];
      slice.squares = sums[v].first.first.value();
      if constexpr (kIsDouble<V>) {
        slice.offset = if_weighted(slice.weight, sums[v].first.second.over(slice.weight));
        const Doubles excess = min(slice.offset * slice.offset * slice.weight, V(0x1p1023));
        slice.squares = max(V(0), slice.squares - excess);
      }
      if (weights.are_given()) {
        // The sum of w * (all - w). For a weight that dwarfs the rest, the rest is summed instead.
        const Doubles rest = sums[v].second.first.value();
        const Doubles products = sums[v].second.second.value() + (slice.weight - rest) * rest;
        const Doubles paired = products / slice.weight;
        const Doubles divisor = (Doubles(1) - correction) * slice.weight + correction * paired;
        slice.divisor = usable(if_weighted(slice.weight, divisor));
      }
    }
  }

  PerSlice<G, Slice> slices_;
};

}  // namespace ml
