// Centring and scaling by a slice's own statistics.
#include "moments.h"

namespace ml {
namespace {

ML_OPTIONS(NormaliseOptions, correction, eps, is_scaled);

// What the deviations are multiplied by.
template <class G>
ML_INLINE PerSlice<G, Doubles> inverse_deviations(const G& group, const Moments<G>& moments) {
  const auto options = group.template options<NormaliseOptions>();
  PerSlice<G, Doubles> scales;
  for (int v = 0; v < group.vectors(); ++v) {
    const Doubles spread = moments[v].variance() + Doubles(options.eps);
    const Doubles inverse = select(spread == Doubles(0), Doubles(0), Doubles(1) / sqrt(spread));
    scales[v] = options.is_scaled != 0 ? inverse : Doubles(1);
  }
  return scales;
}

// kOther is the gain and kExtra the bias. The statistics are count, mean and variance.
struct Normalise {
  template <class G>
  ML_INLINE static void run(const G& group) {
    using V = typename G::Vector;
    const Job& job = group.job;
    const auto options = job.options<NormaliseOptions>();
    const Moments<G> moments(group, options.correction, options.is_scaled != 0);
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
    const auto options = job.options<NormaliseOptions>();
    const bool is_scaled = options.is_scaled != 0;
    const Moments<G> moments(group, options.correction, is_scaled);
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

const Registered<NormaliseOptions> kNormalise("normalise", run<Normalise>);
const Registered<NormaliseOptions> kNormaliseBackward("normalise_backward", run<NormaliseBackward>);

}  // namespace
}  // namespace ml
