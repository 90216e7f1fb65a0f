// Loop order: that of along_lines.h, with the excluded lines blanked as they are passed.
//
// So the output is written once, from its start to its end, and no excluded line is read.
#pragma once

#include "../threads.h"
#include "along_lines.h"

namespace ml {

void blank_lines(const Job& job, char* out, Range lines, Range columns, double blank);

template <class Item, class Compute>
ML_INLINE void write(const Item& entries, double blank, const Compute& compute) {
  using V = decltype(entries[kX]);
  entries.put(kOut, entries.keep(convert<V>(compute(entries)), blank));
}

template <class S, class Compute>
ML_LOOP void map_piece(const S& slices, const Piece& piece, double blank, const Compute compute) {
  int64_t next = piece.lines.begin;  // the first line that is not written yet
  slices.for_included_lines(
      piece, [&](const Addresses& at, const int64_t* lines, int count) ML_INLINED {
        const int64_t end = std::min(next + kLinesInBatch, piece.lines.end);
        const auto blank_up_to = [&](int64_t line) ML_INLINED {
          if (slices.sorted == nullptr && next < line) {
            blank_lines(slices.job, at[kOut], {next, line}, piece.columns, blank);
          }
          next = line + 1;
        };
        along_lines(slices, at, lines, count, piece.columns, blank_up_to,
                    [&](const auto& entries) ML_INLINED { write(entries, blank, compute); });
        blank_up_to(end);
        next = end == piece.lines.end ? piece.lines.begin : end;
      });
}

template <class S, class Compute>
ML_INLINE void map_in_pieces(const S& slices, double blank, const Compute& compute) {
  if (slices.is_one_piece()) {
    map_piece(slices, slices.whole, blank, compute);
  } else {
    const Pieces pieces(slices.job, nullptr, slices.whole, false);
    parallel_for(pieces.count(), slices.threads, [&](int64_t begin, int64_t end) {
      for (int64_t number = begin; number < end; ++number) {
        map_piece(slices, pieces[number], blank, compute);
      }
    });
  }
  for (int64_t at = slices.spare.begin; !S::kIsRun && at < slices.spare.end; ++at) {
    const Range line{slices.sorted[at], slices.sorted[at] + 1};
    blank_lines(slices.job, slices.start[kOut], line, slices.whole.columns, blank);
  }
}

}  // namespace ml
