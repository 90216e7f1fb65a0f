// Replacing the excluded entries.
#include "../traversal/schedule.h"

namespace ml {
namespace {

ML_OPTIONS(FillOptions, value);

struct Fill {
  template <class G>
  ML_INLINE static void run(const G& group) {
    group.map(group.template options<FillOptions>().value,
              [](const auto& e) ML_INLINED { return e.fetch(kX); });
  }
};

const Registered<FillOptions> kFill("fill", run_shape<Fill, Shape::kRun>);

}  // namespace
}  // namespace ml
