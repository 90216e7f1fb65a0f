// Maps of single entries, and the sums that give their parameters' gradients.
#include "../traversal/schedule.h"
#include "../weights.h"

namespace ml {
namespace {

constexpr Slot kCentre = kWeights;
constexpr Slot kScale = kOther;
constexpr Slot kShift = kExtra;

// (x - centre) * scale + shift, where the centre and the shift may be absent.
struct Affine {
  template <class G>
  ML_INLINE static void run(const G& group) {
    const bool has_centre = group.job.has(kCentre);
    const bool has_shift = group.job.has(kShift);
    group.map(0, [=](const auto& e) ML_INLINED {
      const auto x = e.fetch(kX);
      const auto scaled = (has_centre ? x - e[kCentre] : x) * e[kScale];
      return has_shift ? scaled + e[kShift] : scaled;
    });
  }
};

// The sum of grad * (x - centre) * scale, and as a statistic that of grad alone. The centre and
// the scale may be absent. A scale of 0 excludes: it marks a slice without weight or spread.
struct Products {
  template <class G>
  ML_INLINE static void run(const G& group) {
    using State = Both<Total<typename G::Vector>>;
    const bool has_centre = group.job.has(kCentre);
    const bool has_scale = group.job.has(kScale);
    const auto sums = group.template reduce<State>([=](State& state, const auto& e) ML_INLINED {
      const Doubles grad = widen(e.keep(e.fetch(kGrad)));
      e.look_ahead(kX);
      Doubles factor = e.wide(kX);
      if (has_centre) factor = factor - e.exact(kCentre);
      if (has_scale) {
        const Doubles scale = e.exact(kScale);
        factor = if_weighted(scale, factor * scale);
      }
      state.first.add(e.keep(grad * factor));
      state.second.add(grad);
    });
    for (int v = 0; v < group.vectors(); ++v) {
      group.put(kOut, v, sums[v].first.value());
      if (group.job.has(kStatistic1)) group.put(kStatistic1, v, sums[v].second.value());
    }
  }
};

const Registered<> kAffine("affine", run_shape<Affine, Shape::kRun>);
const Registered<> kProducts("products", run<Products>);

}  // namespace
}  // namespace ml
