// Loop order: a few lines at a time, then the columns, and innermost those few lines.
//
// This reduces groups whose columns are kept. Each vector of columns has a state of its own, and
// they are too many for the registers. So a state is loaded once for several lines, which are also
// several streams from memory, and those are faster than one. Each column still meets its lines in
// their order.
#pragma once

#include "slices.h"

namespace ml {

template <class S, class State, class Add>
ML_LOOP void reduce_across(const S& slices, State* states, const Piece& piece, const Add add) {
  constexpr int kLinesAtOnce = 4;
  for (int vector = 0; vector < slices.vectors(); ++vector) states[vector] = State::empty();
  slices.for_included_lines(
      piece, [&](const Addresses& at, const int64_t* lines, int count) ML_INLINED {
        const Plane plane(slices.job, at);
        const Plane plain(slices.job, at, true);
        const int64_t plain_end = slices.is_plain() ? piece.columns.end : 0;
        const int at_once = slices.vectors() == 1 ? count : kLinesAtOnce;
        for (int first = 0; first < count; first += at_once) {
          const int64_t* const end = lines + std::min(first + at_once, count);
          S::along_columns(plane, plain, plain_end, piece.columns,
                           [&](uint64_t column, const auto& entries_at) ML_INLINED {
                             State state = states[column / kLanes];
                             for (const int64_t* line = lines + first; line < end; ++line) {
                               add(state, entries_at(*line, line[kLinesAtOnce], 0));
                             }
                             states[column / kLanes] = state;
                           });
        }
      });
}

}  // namespace ml
