// The variance, and normalising by it. The first option of each kernel is the correction.
#pragma once

#include "sum.h"

namespace ml {

// The sum of w_i w_j over all pairs. It gives (sum w)^2 - sum w^2 with no subtraction, which
// would leave nothing when one weight dwarfs the rest.
struct Pairs {
  Doubles weight, products;

  ML_INLINE static Pairs empty() { return {0, 0}; }
  ML_INLINE void merge(const Pairs& other) {
    products = (products + other.products) + weight * other.weight;
    weight = weight + other.weight;
  }
  template <class Function>
  ML_INLINE Pairs each(Function function) const {
    return {function(weight), function(products)};
  }
};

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

  ML_INLINE explicit Moments(const G& group, bool needs_squares = true) : weights(group) {
    const Doubles correction = group.job.options[0];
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
    using State = Both<Both<Total<V>>, Pairs>;
    const auto sums = group.template reduce<State>([this](State& state, const auto& e) ML_INLINED {
      const Doubles from_mean = e.keep(e.wide(kX) - slices_[e.vector].mean);
      Doubles weighted = from_mean;
      if (weights.are_given()) {
        const Doubles weight = weights.given(e);
        weighted = weighted * weight;
        state.second.merge({weight, -0.0});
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
        const Doubles paired = Doubles(2) * sums[v].second.products / slice.weight;
        const Doubles divisor = (Doubles(1) - correction) * slice.weight + correction * paired;
        slice.divisor = usable(if_weighted(slice.weight, divisor));
      }
    }
  }

  PerSlice<G, Slice> slices_;
};

// The second option says whether to take the square root.
struct Variance {
  template <class G>
  ML_INLINE static void run(const G& group) {
    const Moments<G> moments(group);
    for (int v = 0; v < group.vectors(); ++v) {
      const Doubles variance = moments[v].variance();
      group.put(kOut, v, group.job.options[1] != 0 ? sqrt(variance) : variance);
    }
  }
};

struct VarianceBackward {
  template <class G>
  ML_INLINE static void run(const G& group) {
    const bool is_root = group.job.options[1] != 0;
    const Moments<G> moments(group, is_root);
    PerSlice<G, Doubles> factors;
    for (int v = 0; v < group.vectors(); ++v) {
      const Doubles grad = group.get(kGrad, v) / moments[v].divisor;
      const Doubles variance = moments[v].variance();
      factors[v] =
          is_root ? select(variance == Doubles(0), Doubles(0), grad / sqrt(variance)) : grad + grad;
    }
    group.map(0, [&](const auto& e) ML_INLINED {
      const Doubles slope = factors[e.vector] * moments.deviation(e);
      if (!moments.weights.are_given()) return slope;
      return if_weighted(moments[e.vector].weight, slope * moments.weights.given(e));
    });
  }
};

// What the deviations are multiplied by. Further options: eps, and whether to scale at all.
template <class G>
ML_INLINE PerSlice<G, Doubles> inverse_deviations(const G& group, const Moments<G>& moments) {
  PerSlice<G, Doubles> scales;
  for (int v = 0; v < group.vectors(); ++v) {
    const Doubles spread = moments[v].variance() + Doubles(group.job.options[1]);
    const Doubles inverse = select(spread == Doubles(0), Doubles(0), Doubles(1) / sqrt(spread));
    scales[v] = group.job.options[2] != 0 ? inverse : Doubles(1);
  }
  return scales;
}

// kOther is the gain and kExtra the bias. The statistics are count, mean and variance.
struct Normalise {
  template <class G>
  ML_INLINE static void run(const G& group) {
    using V = typename G::Vector;
    const Job& job = group.job;
    const Moments<G> moments(group, job.options[2] != 0);
    const auto scales = inverse_deviations(group, moments);
    const bool has_gain = job.has(kOther);
    const bool has_bias = job.has(kExtra);
    group.map(0, [&](const auto& e) ML_INLINED {
      V result = convert<V>(moments.deviation(e) * scales[e.vector]);
      if (has_gain) result = result * e[kOther];
      return has_bias ? result + e[kExtra] : result;
    });
    for (int v = 0; job.has(kStatistic1) && v < group.vectors(); ++v) {
      group.put(kStatistic1, v, moments[v].weight);
      group.put(kStatistic2, v, moments[v].mean + moments[v].offset);
      group.put(kStatistic3, v, moments[v].variance());
    }
  }
};

// The statistics are the centre and the scale, for the gradients of the gain and the bias.
struct NormaliseBackward {
  template <class G>
  ML_INLINE static void run(const G& group) {
    using V = typename G::Vector;
    const Job& job = group.job;
    const bool is_scaled = job.options[2] != 0;
    const Moments<G> moments(group, is_scaled);
    const auto scales = inverse_deviations(group, moments);
    const bool has_gain = job.has(kOther);
    const auto incoming = [has_gain](const auto& e) ML_INLINED {
      return widen(e.keep(has_gain ? e.fetch(kGrad) * e[kOther] : e.fetch(kGrad)));
    };
    using State = Both<Total<V>>;
    const auto sums = group.template reduce<State>([&](State& state, const auto& e) ML_INLINED {
      const Doubles grad = incoming(e);
      state.first.add(grad);
      state.second.add(e.keep(grad * moments.deviation(e)));
    });
    PerSlice<G, Doubles> through_mean;
    PerSlice<G, Doubles> through_variance;
    for (int v = 0; v < group.vectors(); ++v) {
      through_mean[v] = if_weighted(moments[v].weight, sums[v].first.over(moments[v].weight));
      through_variance[v] = sums[v].second.over(moments[v].divisor) * scales[v] * scales[v];
      if (job.has(kStatistic1)) {
        group.put(kStatistic1, v, moments[v].mean + moments[v].offset);
        group.put(kStatistic2, v, scales[v]);
      }
    }
    group.map(0, [&](const auto& e) ML_INLINED {
      Doubles shared = through_mean[e.vector];
      if (is_scaled)
        shared = multiply_add(moments.deviation(e), through_variance[e.vector], shared);
      if (moments.weights.are_given()) shared = shared * moments.weights.given(e);
      return (incoming(e) - shared) * scales[e.vector];
    });
  }
};

}  // namespace ml
