// Recurrences along the one reduced axis.
#include "../traversal/schedule.h"
#include "../weights.h"

namespace ml {
namespace {

ML_OPTIONS(ScanOptions, reverse, discount);
ML_OPTIONS(HoldOptions, reverse);  // which leaves the discount 0, and unused

using ml::select;
ML_INLINE double select(bool condition, double yes, double no) { return condition ? yes : no; }

// A step takes vectors or single values. It updates the state, and returns the output.
struct RunningSum {
  template <class W, class Flags>
  ML_INLINE static W step(W& state, W x, Flags included, W discount) {
    state = select(included, x + discount * state, state);
    return select(included, state, W(0));
  }
};

struct Hold {
  template <class W, class Flags>
  ML_INLINE static W step(W& state, W x, Flags included, W /*discount*/) {
    return state = select(included, x, state);
  }
};

// Run the other way, it hands each included entry the gradients of all that held it.
struct Collect {
  template <class W, class Flags>
  ML_INLINE static W step(W& state, W x, Flags included, W /*discount*/) {
    const W total = state + x;
    state = select(included, W(0), total);
    return select(included, total, W(0));
  }
};

template <class Rule>
struct Scan {
  template <class G>
  ML_INLINE static void run(const G& group) {
    if constexpr (G::kIsRun) {
      along_lanes(group);
    } else {
      across_lines(group);
    }
  }

 private:
  template <class G>
  ML_INLINE static void across_lines(const G& group) {
    const Job& job = group.job;
    const Plane plane(job, group.start);
    const Doubles discount = job.options<ScanOptions>().discount;
    const int64_t lines = group.whole.lines.end;
    PerSlice<G, Doubles> states;
    for (int v = 0; v < group.vectors(); ++v) states[v] = 0;
    for (int64_t done = 0; done < lines; ++done) {
      const int64_t line = job.options<ScanOptions>().reverse != 0 ? lines - 1 - done : done;
      const bool is_in =
          !G::kIsRows || includes(job, group.start[kMask] + line * job.plan.lines.step[kMask]);
      for_vectors(group.whole.columns, [&](int64_t column, Span span) ML_INLINED {
        const auto e = group.item(plane, line, column, span);
        const Mask included = is_in ? e.included : Span(0).mask;
        const Doubles out = Rule::step(states[e.vector], e.wide(kX), included, discount);
        e.put(kOut, convert<typename G::Vector>(out));
      });
    }
  }

  template <class G>
  ML_INLINE static void along_lanes(const G& group) {
    const Job& job = group.job;
    const Plane plane(job, group.start);
    const bool is_reversed = job.options<ScanOptions>().reverse != 0;
    const bool is_in = !job.masks_whole_lines() || includes(job, group.start[kMask]);
    const double discount = job.options<ScanOptions>().discount;
    const int64_t vectors = divide_up(group.whole.columns.end, kLanes);
    double state = 0;
    for (int64_t done = 0; done < vectors; ++done) {
      const int64_t column = kLanes * (is_reversed ? vectors - 1 - done : done);
      const auto e = group.item(plane, 0, column, group.whole.columns.span_at(column));
      const uint32_t bits = is_in ? bits_of(e.included) : 0;
      auto lanes = bit_cast<std::array<double, kLanes>>(e.wide(kX));
      for (int i = 0; i < e.span.count; ++i) {
        const int lane = is_reversed ? e.span.count - 1 - i : i;
        lanes[lane] = Rule::step(state, lanes[lane], (bits >> lane & 1U) != 0, discount);
      }
      e.put(kOut, convert<typename G::Vector>(bit_cast<Doubles>(lanes)));
    }
  }
};

const Registered<ScanOptions> kRunningSum("running_sum", run<Scan<RunningSum>>);
const Registered<HoldOptions> kHold("hold", run<Scan<Hold>>);
const Registered<HoldOptions> kCollect("collect", run<Scan<Collect>>);

}  // namespace
}  // namespace ml
