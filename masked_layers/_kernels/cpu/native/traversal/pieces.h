// Cutting a long reduction into pieces, which any thread may take and which are merged in order.
// The cuts never depend on the number of threads, so neither do the bits of a result.
#pragma once

#include <vector>

#include "../job.h"

namespace ml {

struct Piece {
  Range planes, lines, columns;
};

class Pieces {
 public:
  // With `by_rank`, each piece but the last holds the same number of included positions.
  ML_LOOP Pieces(const Job& job, const char* mask, const Piece& whole, bool by_rank)
      : whole_(whole), plan_(job.plan) {
    if (by_rank && plan_.reduces_columns != 0) {
      cut_by_rank(job, mask, job.streams[kMask], whole.columns, plan_.piece_columns);
    } else if (by_rank) {
      cut_by_rank(job, mask, job.mask_over_lines, whole.lines, plan_.piece_lines);
    }
    over_lines_ = divide_up(whole.lines.size(), plan_.piece_lines);
    over_columns_ = divide_up(whole.columns.size(), plan_.piece_columns);
  }

  int64_t count() const {
    if (!cuts_.empty()) return static_cast<int64_t>(cuts_.size()) - 1;
    return divide_up(whole_.planes.size(), plan_.piece_planes) * over_lines_ * over_columns_;
  }

  [[gnu::noinline]] Piece operator[](int64_t number) const {
    if (!cuts_.empty()) {
      Piece piece = whole_;
      (plan_.reduces_columns != 0 ? piece.columns : piece.lines) = {cuts_[number],
                                                                    cuts_[number + 1]};
      return piece;
    }
    return {part(whole_.planes, plan_.piece_planes, number / over_columns_ / over_lines_),
            part(whole_.lines, plan_.piece_lines, number / over_columns_ % over_lines_),
            part(whole_.columns, plan_.piece_columns, number % over_columns_)};
  }

 private:
  static Range part(Range whole, int64_t size, int64_t number) {
    const int64_t begin = whole.begin + number * size;
    return {begin, std::min(begin + size, whole.end)};
  }

  void cut_by_rank(const Job& job, const char* mask, const Stream& stream, Range positions,
                   int64_t size) {
    cuts_.push_back(0);
    int64_t room = size;
    for (int64_t at = 0; at < positions.end; at += kLanes) {
      uint32_t bits =
          bits_of(load_mask(job, mask + at * stream.step, stream, positions.span_at(at)));
      if (__builtin_popcount(bits) > room) {
        for (; room > 0; --room) bits &= bits - 1;
        cuts_.push_back(at + __builtin_ctz(bits));
        room = size;
      }
      room -= __builtin_popcount(bits);
    }
    cuts_.push_back(positions.end);
  }

  Piece whole_;
  const Plan& plan_;
  int64_t over_lines_, over_columns_;
  std::vector<int64_t> cuts_;
};

}  // namespace ml
