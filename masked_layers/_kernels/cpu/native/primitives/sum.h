// Weighted sums and means of a term of each entry.
#pragma once

#include "../traversal/schedule.h"
#include "../weights.h"

namespace ml {

ML_OPTIONS(SumOptions, is_mean, eps);

// The term of a plain sum, which is 0 where excluded, and its chain rule. pointwise_loss.cpp has
// the others.
struct Identity {
  template <class E>
  ML_INLINE static Doubles value(const E& e) {
    e.look_ahead(kX);
    return e.keep(e.wide(kX));
  }
  template <class E, class V>
  ML_INLINE static V chain(const E& /*e*/, V from_above) {
    return from_above;
  }
};

// Calls use(vector, total of weight * term, total weight) for each vector of slices.
template <class Term, class G, class Use>
ML_INLINE void with_totals(const G& group, const Weights<G>& weights, const Use& use) {
  using Terms = Total<typename G::Vector>;
  const auto hand_over = [&](const auto& sums) ML_INLINED {
    for (int v = 0; v < group.vectors(); ++v) use(v, sums[v].first, sums[v].second.value());
  };
  if (weights.are_given()) {
    hand_over(group.template reduce<Both<Terms>>([&weights](auto& state, const auto& e) ML_INLINED {
      const Doubles weight = weights.given(e);
      state.first.add(weight * Term::value(e));
      state.second.add(weight);
    }));
  } else {
    hand_over(group.template reduce<Both<Terms, Count>>([](auto& state, const auto& e) ML_INLINED {
      state.first.add(Term::value(e));
      state.second.add(e.included);
    }));
  }
}

template <class Term>
struct Sum {
  template <class G>
  ML_INLINE static void run(const G& group) {
    const bool is_mean = group.template options<SumOptions>().is_mean != 0;
    const Doubles eps = group.template options<SumOptions>().eps;
    const Weights<G> weights(group);
    with_totals<Term>(group, weights, [&](int v, const auto& total, Doubles weight) ML_INLINED {
      group.put(kOut, v,
                is_mean ? if_weighted(weight, total.over(weight + eps * weights.scale(v)))
                        : total.over(weights.scale(v)));
    });
  }
};

template <class Term>
struct SumBackward {
  template <class G>
  ML_INLINE static void run(const G& group) {
    using V = typename G::Vector;
    const bool is_mean = group.template options<SumOptions>().is_mean != 0;
    const Doubles eps = group.template options<SumOptions>().eps;
    const Weights<G> weights(group, is_mean);
    PerSlice<G, Doubles> factors;
    PerSlice<G, V> rounded;
    PerSlice<G, Mask> counts;
    if (is_mean) factors = weights.totals(group);
    for (int v = 0; v < group.vectors(); ++v) {
      const Doubles weight = is_mean ? factors[v] : Doubles(1);
      const Doubles grad = group.get(kGrad, v);
      counts[v] = weight != Doubles(0);
      factors[v] = is_mean ? grad / (weight + eps * weights.scale(v)) : grad;
      rounded[v] = convert<V>(factors[v]);
    }
    group.map(0, [&](const auto& e) ML_INLINED {
      if (!weights.are_given()) return Term::chain(e, rounded[e.vector]);
      const V share = convert<V>(factors[e.vector] * weights.given(e));
      return select(counts[e.vector], Term::chain(e, share), V(0));
    });
  }
};

}  // namespace ml
