// The first or last included line of a kRows group.
#include "../traversal/schedule.h"

namespace ml {
namespace {

ML_OPTIONS(EdgeOptions, is_last);

// -1 if there is none.
template <class G>
ML_INLINE int64_t edge_line(const G& group) {
  const bool is_last = group.template options<EdgeOptions>().is_last != 0;
  int64_t found = -1;
  group.for_included_lines(group.whole,
                           [&](const Addresses&, const int64_t* lines, int count) ML_INLINED {
                             if (count > 0 && (is_last || found < 0))
                               found = lines[is_last ? count - 1 : 0];
                           });
  return found;
}

struct Edge {
  template <class G>
  ML_INLINE static void run(const G& group) {
    const int64_t line = edge_line(group);
    const Plane plane(group.job, group.start);
    for (int v = 0; v < group.vectors(); ++v) {
      const int64_t column = int64_t{v} * kLanes;
      const auto e = group.item(plane, line, column, group.whole.columns.span_at(column));
      group.put(kOut, v, line < 0 ? Doubles(0) : widen(e[kX]));
    }
  }
};

struct EdgeBackward {
  template <class G>
  ML_INLINE static void run(const G& group) {
    using V = typename G::Vector;
    const int64_t line = edge_line(group);
    group.map(0, [&](const auto& e) ML_INLINED {
      return e.line == line ? convert<V>(group.get(kGrad, e.vector)) : V(0);
    });
  }
};

const Registered<EdgeOptions> kEdge("edge", run_shape<Edge, Shape::kRows>);
const Registered<EdgeOptions> kEdgeBackward("edge_backward", run_shape<EdgeBackward, Shape::kRows>);

}  // namespace
}  // namespace ml
