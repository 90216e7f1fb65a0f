// The sum of magnitudes, or the root of the sum of squares.
#include "../traversal/schedule.h"
#include "../weights.h"

namespace ml {
namespace {

ML_OPTIONS(NormOptions, is_root);

template <class G>
ML_INLINE PerSlice<G, Doubles> norms(const G& group) {
  using State = Total<typename G::Vector>;
  const bool is_root = group.template options<NormOptions>().is_root != 0;
  const auto totals = group.template reduce<State>([=](State& total, const auto& e) ML_INLINED {
    e.look_ahead(kX);
    const Doubles x = e.keep(e.wide(kX));
    total.add(is_root ? x * x : abs(x));
  });
  PerSlice<G, Doubles> result;
  for (int v = 0; v < group.vectors(); ++v) {
    result[v] = is_root ? sqrt(totals[v].value()) : totals[v].value();
  }
  return result;
}

struct Norm {
  template <class G>
  ML_INLINE static void run(const G& group) {
    const auto found = norms(group);
    for (int v = 0; v < group.vectors(); ++v) group.put(kOut, v, found[v]);
  }
};

struct NormBackward {
  template <class G>
  ML_INLINE static void run(const G& group) {
    const bool is_root = group.template options<NormOptions>().is_root != 0;
    auto factors = norms(group);
    for (int v = 0; v < group.vectors(); ++v) {
      const Doubles grad = group.get(kGrad, v);
      factors[v] = is_root ? if_weighted(factors[v], grad / factors[v]) : grad;
    }
    group.map(0, [&](const auto& e) ML_INLINED {
      const Doubles x = e.wide(kX);
      if (is_root) return factors[e.vector] * x;
      const Doubles zero = 0;
      return factors[e.vector] * select(zero < x, Doubles(1), select(x < zero, Doubles(-1), zero));
    });
  }
};

const Registered<NormOptions> kNorm("norm", run<Norm>);
const Registered<NormOptions> kNormBackward("norm_backward", run<NormBackward>);

}  // namespace
}  // namespace ml
