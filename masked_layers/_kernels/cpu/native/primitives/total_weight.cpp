// The weight of each slice.
#include "../traversal/schedule.h"
#include "../weights.h"

namespace ml {
namespace {

struct TotalWeight {
  template <class G>
  ML_INLINE static void run(const G& group) {
    const auto totals = Weights<G>(group, false).totals(group);
    for (int v = 0; v < group.vectors(); ++v) group.put(kOut, v, totals[v]);
  }
};

const Registered<> kTotalWeight("total_weight", run<TotalWeight>);

}  // namespace
}  // namespace ml
