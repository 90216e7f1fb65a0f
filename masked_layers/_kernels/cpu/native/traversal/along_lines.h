// Loop order: one line after the other, each from its first column to its last.
//
// Memory is read in the order in which it lies. This serves all that has no state for each column:
// every map, and the reduction of a kRun group, whose one state stays in registers.
#pragma once

#include "slices.h"

namespace ml {

// Short slices are many, so a slice of one float32 line skips all that others have to work out.
template <class S>
ML_INLINE bool is_one_plain_line(const S& slices) {
  const Job& job = slices.job;
  return slices.is_plain() && slices.whole.lines.end == 1 && !job.by_rank &&
         slices.whole.columns.end <= job.plan.piece_columns;
}

template <class S, class Visit>
ML_INLINE void along_plain_line(const S& slices, const Visit& visit) {
  const Plane plane(slices.job, slices.start, true);
  const Range columns = slices.whole.columns;
  int64_t column = 0;
  for (; column + kLanes <= columns.end; column += kLanes) {
    visit(S::template item<true>(plane, 0, column, Span(kLanes), 0, column + kColumnsAhead));
  }
  if (column < columns.end)
    visit(S::template item<true>(plane, 0, column, columns.span_at(column)));
}

// Calls begin(line) for each of the lines, and then visit(entries) along it.
template <class S, class Begin, class Visit>
ML_INLINE void along_lines(const S& slices, const Addresses& at, const int64_t* lines, int count,
                           Range columns, const Begin& begin, const Visit& visit) {
  const Plane plane(slices.job, at);
  const Plane plain(slices.job, at, true);
  const int64_t plain_end = slices.is_plain() ? columns.end : 0;
  // Memory is asked for what lies further along a long line, and else for a later line.
  const int64_t length = slices.whole.columns.end;
  const int short_distance = length > kColumnsAhead / 4 ? 2 : 4;
  const int distance = length > 4 * kColumnsAhead ? 0 : short_distance;
  for (int i = 0; i < count; ++i) {
    const int64_t line = lines[i];
    const int64_t later = lines[i + distance];
    const int64_t ahead = later == line ? kColumnsAhead : 0;
    begin(line);
    S::along_columns(plane, plain, plain_end, columns,
                     [&](int64_t, const auto& entries_at)
                         ML_INLINED { visit(entries_at(line, later, ahead)); });
  }
}

template <class S, class State, class Add>
[[gnu::noinline]] void reduce_packed(const S& slices, State* result, Range columns,
                                     const Add& add) {
  const PackedLine<typename S::Vector> packed(slices.job, slices.start, columns);
  const S line{packed.job, packed.start, {{0, 1}, {0, 1}, packed.columns}, 1};
  reduce_along(line, result, line.whole, add);
}

// Folds a piece of a kRun group into the lanes of one state.
template <class S, class State, class Add>
ML_LOOP void reduce_along(const S& slices, State* result, const Piece& piece, const Add add) {
  if (slices.job.by_rank) {  // holes must not decide which lane adds an entry
    return reduce_packed(slices, result, piece.columns, add);
  }
  State state = State::empty();
  slices.for_included_lines(
      piece, [&](const Addresses& at, const int64_t* lines, int count) ML_INLINED {
        along_lines(
            slices, at, lines, count, piece.columns, [](int64_t) {},
            [&](const typename S::Item& entries) ML_INLINED { add(state, entries); });
      });
  *result = state;
}

// Merges a state's lanes, and leaves the result in each. The first three are merged from left to
// right, as the lines of a kColumns group are, so that both give slices that short the same bits.
template <class State>
ML_INLINE State merge_lanes(State state) {
  if constexpr (kLanes > 8)
    state.merge(state.each([](auto v) ML_INLINED { return swap_lanes<8>(v); }));
  if constexpr (kLanes > 4)
    state.merge(state.each([](auto v) ML_INLINED { return swap_lanes<4>(v); }));
  state.merge(state.each([](auto v) ML_INLINED { return swap_lanes<1>(v); }));
  state.merge(state.each([](auto v) ML_INLINED { return swap_lanes<2>(v); }));
  return state;
}

}  // namespace ml
