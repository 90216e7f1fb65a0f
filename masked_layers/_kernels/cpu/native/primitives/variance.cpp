// The variance and the standard deviation.
#include "moments.h"

namespace ml {
namespace {

ML_OPTIONS(VarianceOptions, correction, is_root);

struct Variance {
  template <class G>
  ML_INLINE static void run(const G& group) {
    const auto options = group.template options<VarianceOptions>();
    const Moments<G> moments(group, options.correction, true);
    for (int v = 0; v < group.vectors(); ++v) {
      const Doubles variance = moments[v].variance();
      group.put(kOut, v, options.is_root != 0 ? sqrt(variance) : variance);
    }
  }
};

struct VarianceBackward {
  template <class G>
  ML_INLINE static void run(const G& group) {
    const auto options = group.template options<VarianceOptions>();
    const bool is_root = options.is_root != 0;
    const Moments<G> moments(group, options.correction, is_root);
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

const Registered<VarianceOptions> kVariance("variance", run<Variance>);
const Registered<VarianceOptions> kVarianceBackward("variance_backward", run<VarianceBackward>);

}  // namespace
}  // namespace ml
