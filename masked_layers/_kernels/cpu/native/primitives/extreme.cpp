// The largest or smallest included entry, and its position. The sign is 1 or -1 respectively.
#include "../traversal/schedule.h"
#include "../weights.h"

namespace ml {
namespace {

ML_OPTIONS(ExtremeOptions, sign);

template <class G>
ML_INLINE auto signed_peaks(const G& group) {
  using V = typename G::Vector;
  const V sign = group.template options<ExtremeOptions>().sign;
  return group.template reduce<Peak<V>>([sign](Peak<V>& peak, const auto& e)
                                            ML_INLINED { peak.add(e, e.fetch(kX) * sign); });
}

template <class G>
ML_INLINE PerSlice<G, typename G::Vector> extremes(const G& group) {
  using V = typename G::Vector;
  const auto peaks = signed_peaks(group);
  PerSlice<G, V> result;
  for (int v = 0; v < group.vectors(); ++v) {
    result[v] = select(peaks[v].is_empty(), V(0),
                       peaks[v].value() * V(group.template options<ExtremeOptions>().sign));
  }
  return result;
}

struct Extreme {
  template <class G>
  ML_INLINE static void run(const G& group) {
    const auto best = extremes(group);
    for (int v = 0; v < group.vectors(); ++v) group.put(kOut, v, widen(best[v]));
  }
};

// Ties share the gradient. A NaN ties with nothing, and gives NaN to its slice, as in torch.
struct ExtremeBackward {
  template <class G>
  ML_INLINE static void run(const G& group) {
    using V = typename G::Vector;
    const auto best = extremes(group);
    const auto is_hit = [&best](const auto& e)
                            ML_INLINED { return (e[kX] == best[e.vector]) & e.included; };
    const auto ties = group.template reduce<Count>([&](Count& count, const auto& e)
                                                       ML_INLINED { count.add(is_hit(e)); });
    PerSlice<G, V> shares;
    for (int v = 0; v < group.vectors(); ++v) {
      shares[v] = convert<V>(group.get(kGrad, v) / ties[v].value());
    }
    group.map(0, [&](const auto& e)
                     ML_INLINED { return shares[e.vector] * select(is_hit(e), V(1), V(0)); });
  }
};

struct LocateExtreme {
  template <class G>
  ML_INLINE static void run(const G& group) {
    const auto best = extremes(group);
    using Earliest = Largest<Doubles>;  // of the negated positions
    const auto earliest =
        group.template reduce<Earliest>([&](Earliest& state, const auto& e) ML_INLINED {
          const auto x = e[kX];
          const Mask is_hit = ((x == best[e.vector]) | is_nan(x)) & e.included;
          if (any(is_hit)) state.merge({select(is_hit, -G::position(e), Doubles(-kInfinity))});
        });
    for (int v = 0; v < group.vectors(); ++v) {
      const Doubles found = earliest[v].value;
      group.put(kOut, v, select(found == Doubles(-kInfinity), Doubles(-1), -found));
    }
  }
};

const Registered<ExtremeOptions> kExtreme("extreme", run<Extreme>);
const Registered<ExtremeOptions> kExtremeBackward("extreme_backward", run<ExtremeBackward>);
const Registered<ExtremeOptions> kLocateExtreme("locate_extreme", run<LocateExtreme>);

}  // namespace
}  // namespace ml
