// A group of slices, and the steps that every traversal of it is made of.
//
// The loops nest as planes, then lines, then columns. The columns are innermost because they are
// innermost in memory, so vectors run along them. A mask of whole lines is first turned into a
// list of the included ones, which is why padding costs no time.
#pragma once

#include "entries.h"
#include "pieces.h"

namespace ml {

enum class Shape : uint8_t {
  kRun,      // one slice, with vectors along it
  kRows,     // slices side by side in the lanes, under a mask of whole lines
  kColumns,  // the same, under a mask that differs between them
};

constexpr int kLinesInBatch = 256;  // that are listed at a time
constexpr int kLinesAhead = 8;      // that a loop may read in a list beyond the line that it is at

// Writes the numbers of the lines that may include something, and returns how many there are.
int list_lines(const Job& job, const int64_t* sorted, const char* mask, Range batch,
               int64_t* lines);

template <class V, Shape kShape>
struct Slices {
  using Vector = V;
  using Item = Entries<V, kShape == Shape::kRows>;
  static constexpr bool kIsRun = kShape == Shape::kRun;
  static constexpr bool kIsRows = kShape == Shape::kRows;
  static constexpr int kMaxVectors = kIsRun ? 1 : 256 / sizeof(typename V::Scalar);

  const Job& job;
  Addresses start;
  Piece whole;
  int threads;
  const int64_t* sorted = nullptr;  // a segment's lines are sorted[whole.lines]
  Range spare{0, 0};                // and sorted[spare] are excluded ones for it to blank

  ML_INLINE int vectors() const {
    return kIsRun ? 1 : static_cast<int>(divide_up(whole.columns.end, kLanes));
  }
  ML_INLINE bool is_plain() const { return !kIsDouble<V> && job.is_plain; }
  ML_INLINE bool is_one_piece() const {
    const Plan& plan = job.plan;
    return whole.planes.end <= plan.piece_planes && whole.lines.size() <= plan.piece_lines &&
           whole.columns.end <= plan.piece_columns;
  }

  template <bool kIsPlain = false>
  ML_INLINE static Item item(const Plane& plane, int64_t line, int64_t column, Span span,
                             int64_t later_line = 0, int64_t later_column = 0) {
    const int vector = kIsRun ? 0 : static_cast<int>(static_cast<uint64_t>(column) / kLanes);
    Item item{plane, line, column, later_line, later_column, span, span.mask, vector};
    const Stream mask = item.stream(kMask);
    if (kIsPlain && !kIsRows && ML_LIKELY(mask.access == Access::kBool)) {
      item.included = load_bools(item.address(kMask, line, 0) + column, span);
    } else if (kShape == Shape::kColumns || (kIsRun && mask.step != 0)) {
      item.included = load_mask(*plane.job, item.address(kMask), mask, span);
    }
    return item;
  }

  // Calls visit(plane's addresses, lines, count) with batches of the lines that may include
  // something. The last line is repeated kLinesAhead times after them.
  template <class Visit>
  ML_INLINE void for_included_lines(const Piece& piece, const Visit& visit) const {
    for (int64_t number = piece.planes.begin; number < piece.planes.end; ++number) {
      const Addresses at = number == 0 ? start : job.plan.planes.find(start, number);
      for (int64_t first = piece.lines.begin; first < piece.lines.end; first += kLinesInBatch) {
        int64_t lines[kLinesInBatch + kLinesAhead];
        const Range batch{first, std::min(first + kLinesInBatch, piece.lines.end)};
        visit(at, lines, list_lines(job, sorted, at[kMask], batch, lines));
      }
    }
  }

  // Calls visit(column, entries_at) for each vector, where entries_at(line, later line, later
  // column) gives an Item. Whole vectors of float32 up to `plain_end` have a loop of their own.
  template <class Visit>
  ML_INLINE static void along_columns(const Plane& plane, const Plane& plain, int64_t plain_end,
                                      Range columns, const Visit& visit) {
    if constexpr (!kIsDouble<V>) {
      for (; columns.begin + kLanes <= plain_end; columns.begin += kLanes) {
        visit(columns.begin, [&](int64_t line, int64_t later, int64_t ahead) ML_INLINED {
          return item<true>(plain, line, columns.begin, Span(kLanes), later, columns.begin + ahead);
        });
      }
    }
    for_vectors(columns, [&](int64_t column, Span span) ML_INLINED {
      visit(column, [&](int64_t line, int64_t later, int64_t ahead) ML_INLINED {
        return item(plane, line, column, span, later, column + ahead);
      });
    });
  }
};

}  // namespace ml
