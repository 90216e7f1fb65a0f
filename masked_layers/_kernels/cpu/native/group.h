// The one traversal that all kernels share. A kernel is written for a group of slices, which it
// reduces and maps as often as it needs, while they are in the cache.
#pragma once

#include "entries.h"
#include "pieces.h"
#include "threads.h"

namespace ml {

enum class Shape : uint8_t {
  kRun,      // one slice, with vectors along it
  kRows,     // slices side by side in the lanes, under a mask of whole lines
  kColumns,  // the same, under a mask that differs between them
};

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

template <class V, Shape kShape>
struct Group {
  using Vector = V;
  using Item = Entries<V, kShape == Shape::kRows>;
  static constexpr bool kIsRun = kShape == Shape::kRun;
  static constexpr bool kIsRows = kShape == Shape::kRows;
  static constexpr int kMaxVectors = kIsRun ? 1 : 256 / sizeof(typename V::Scalar);

  // One T for each vector of slices.
  template <class T>
  using PerSlice = std::array<T, kMaxVectors>;

  const Job& job;
  Addresses start;
  Piece whole;
  int threads;
  const int64_t* sorted = nullptr;  // a segment's lines are sorted[whole.lines]
  Range spare{0, 0};                // and sorted[spare] are excluded ones for it to blank

  ML_INLINE int vectors() const {
    return kIsRun ? 1 : static_cast<int>(divide_up(whole.columns.end, kLanes));
  }

  // An operand with one value for each slice.
  ML_INLINE Doubles get(Slot slot, int vector) const {
    return slices({job, start}, vector).exact(slot);
  }
  ML_INLINE void put(Slot slot, int vector, Doubles value) const {
    if constexpr (kIsRun) {
      const double single = value.low[0];
      const auto rounded = static_cast<float>(single);
      const Dtype dtype = job.streams[slot].dtype;
      if (ML_LIKELY(dtype == Dtype::kFloat32)) {
        std::memcpy(start[slot], &rounded, sizeof rounded);
      } else {
        scatter(start[slot], 0, dtype, 1, Doubles(single));
      }
    } else {
      const Plane plane(job, start);
      const Item at = slices(plane, vector);
      const Stream stream = at.stream(slot);
      if (stream.dtype == Dtype::kFloat64 || stream.dtype == Dtype::kInt64) {
        ml::put(at.address(slot), stream, at.span, value);
      } else {
        ml::put(at.address(slot), stream, at.span, narrow(value));
      }
    }
  }

  // Where the entries stand along the one reduced axis.
  ML_INLINE static Doubles position(const Item& item) {
    if (kIsRun) return lane_numbers() + Doubles(static_cast<double>(item.column + item.line));
    return static_cast<double>(item.line);
  }

  // Folds the entries into a State for each slice, with add(state, entries).
  template <class State, class Add>
  ML_INLINE PerSlice<State> reduce(const Add& add) const {
    PerSlice<State> states;
    if (is_one_plain_line()) {
      clear(states.data());
      if (!job.masks_whole_lines() || includes(job, start[kMask])) {
        along_plain_line([&](const Item& entries) ML_INLINED { add(states[0], entries); });
      }
    } else {
      PerSlice<State> apart;  // so that a run's state stays in registers on the path above
      reduce_pieces(kIsRun ? apart.data() : states.data(), add);
      if (kIsRun) states[0] = apart[0];
    }
    if constexpr (kIsRun) states[0] = merge_lanes(states[0]);
    return states;
  }

  // Writes compute(entries) to kOut where included, and `blank` elsewhere.
  template <class Compute>
  ML_INLINE void map(double blank, const Compute& compute) const {
    if (is_one_plain_line() && (!job.masks_whole_lines() || includes(job, start[kMask]))) {
      along_plain_line([&](const Item& entries) ML_INLINED { write(entries, blank, compute); });
    } else if (is_one_piece()) {
      map_piece(whole, blank, compute);
    } else {
      const Pieces pieces(job, nullptr, whole, false);
      parallel_for(pieces.count(), threads, [&](int64_t begin, int64_t end) {
        for (int64_t number = begin; number < end; ++number) {
          map_piece(pieces[number], blank, compute);
        }
      });
    }
    if constexpr (!kIsRun) {
      for (int64_t at = spare.begin; at < spare.end; ++at) {
        blank_lines(start[kOut], {sorted[at], sorted[at] + 1}, whole.columns, blank);
      }
    }
  }

  // Calls visit(plane's addresses, lines, count) with batches of the lines that may include
  // something. The last line is repeated kLinesAtOnce times after them, for looking ahead.
  template <class Visit>
  ML_INLINE void for_included_lines(const Piece& piece, const Visit& visit) const {
    for (int64_t number = piece.planes.begin; number < piece.planes.end; ++number) {
      const Addresses at = number == 0 ? start : job.plan.planes.find(start, number);
      for (int64_t first = piece.lines.begin; first < piece.lines.end; first += kBatch) {
        int64_t lines[kBatch + kLinesAtOnce];
        const int count =
            list_lines(at[kMask], {first, std::min(first + kBatch, piece.lines.end)}, lines);
        std::fill_n(lines + count, kLinesAtOnce, count == 0 ? 0 : lines[count - 1]);
        visit(at, lines, count);
      }
    }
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

 private:
  static constexpr int kBatch = 256;
  // Lines that are added while a state is in registers. They are also that many streams from
  // memory, which is faster than one.
  static constexpr int kLinesAtOnce = 4;
  static constexpr int64_t kMaxPartialBytes = 1 << 18;

  ML_INLINE Item slices(const Plane& plane, int vector) const {
    const int64_t column = int64_t{vector} * kLanes;
    const Span span = kIsRun ? Span(1) : whole.columns.span_at(column);
    return {plane, 0, column, 0, 0, span, span.mask, vector};
  }

  ML_INLINE int lines_ahead() const {
    if (whole.columns.end > 4 * kColumnsAhead) return 0;
    return whole.columns.end > kColumnsAhead / 4 ? 2 : kLinesAtOnce;
  }

  ML_INLINE bool is_one_piece() const {
    const Plan& plan = job.plan;
    return whole.planes.end <= plan.piece_planes && whole.lines.size() <= plan.piece_lines &&
           whole.columns.end <= plan.piece_columns;
  }
  ML_INLINE bool is_plain() const { return !kIsDouble<V> && job.is_plain; }
  // Short slices are many, so this case skips all that the others have to work out.
  ML_INLINE bool is_one_plain_line() const {
    return kIsRun && is_plain() && whole.lines.end == 1 && !job.by_rank &&
           whole.columns.end <= job.plan.piece_columns;
  }

  template <class State>
  ML_INLINE void clear(State* states) const {
    for (int vector = 0; vector < vectors(); ++vector) states[vector] = State::empty();
  }

  [[gnu::noinline]] int list_lines(const char* mask, Range batch, int64_t* lines) const {
    int count = 0;
    if (sorted != nullptr || !job.masks_whole_lines()) {
      for (int64_t at = batch.begin; at < batch.end; ++at) {
        lines[count++] = sorted != nullptr ? sorted[at] : at;
      }
      return count;
    }
    const Stream& stream = job.mask_over_lines;
    for (int64_t first = batch.begin; first < batch.end; first += 64) {
      uint64_t bits = 0;
      for (int64_t at = first; at < std::min(first + 64, batch.end); at += kLanes) {
        const Mask included = load_mask(job, mask + at * stream.step, stream, batch.span_at(at));
        bits |= uint64_t{bits_of(included)} << (at - first);
      }
      for (; bits != 0; bits &= bits - 1) lines[count++] = first + __builtin_ctzll(bits);
    }
    return count;
  }

  template <class Visit>
  ML_INLINE void along_plain_line(const Visit& visit) const {
    const Plane plane(job, start, true);
    const int64_t end = whole.columns.end;
    int64_t column = 0;
    for (; column + kLanes <= end; column += kLanes) {
      visit(item<true>(plane, 0, column, Span(kLanes), 0, column + kColumnsAhead));
    }
    if (column < end) visit(item<true>(plane, 0, column, whole.columns.span_at(column)));
  }

  // Calls visit(column, entries_at) for each vector, where entries_at(line, later line, later
  // column) gives an Item. The whole vectors of a plain job have a loop of their own.
  template <class Visit>
  ML_INLINE static void along_columns(const Plane& plane, const Plane& plain, int64_t plain_end,
                                      Range columns, const Visit& visit) {
    for (; !kIsDouble<V> && columns.begin + kLanes <= plain_end; columns.begin += kLanes) {
      visit(columns.begin, [&](int64_t line, int64_t later, int64_t ahead) ML_INLINED {
        return item<true>(plain, line, columns.begin, Span(kLanes), later, columns.begin + ahead);
      });
    }
    for_vectors(columns, [&](int64_t column, Span span) ML_INLINED {
      visit(column, [&](int64_t line, int64_t later, int64_t ahead) ML_INLINED {
        return item(plane, line, column, span, later, column + ahead);
      });
    });
  }

  // Calls begin(line) for each of the lines, and then visit(entries) along it.
  template <class Begin, class Visit>
  ML_INLINE void line_by_line(const Addresses& at, const int64_t* lines, int count, Range columns,
                              const Begin& begin, const Visit& visit) const {
    const Plane plane(job, at);
    const Plane plain(job, at, true);
    const int64_t plain_end = is_plain() ? columns.end : 0;
    const int distance = lines_ahead();
    for (int i = 0; i < count; ++i) {
      const int64_t line = lines[i];
      const int64_t later = lines[i + distance];
      const int64_t ahead = later == line ? kColumnsAhead : 0;
      begin(line);
      along_columns(plane, plain, plain_end, columns,
                    [&](int64_t, const auto& entries_at)
                        ML_INLINED { visit(entries_at(line, later, ahead)); });
    }
  }

  template <class State, class Add>
  [[gnu::noinline]] void reduce_packed(State* state, Range columns, const Add& add) const {
    const PackedLine<V> packed(job, start, columns);
    const Group group{packed.job, packed.start, {{0, 1}, {0, 1}, packed.columns}, 1};
    group.reduce_piece(state, group.whole, add);
  }

  template <class State, class Add>
  [[gnu::noinline]] void reduce_piece(State* states, const Piece& piece, const Add add) const {
    const Range columns = piece.columns;
    if constexpr (kIsRun) {
      if (job.by_rank) return reduce_packed(states, columns, add);
      State state = State::empty();
      for_included_lines(piece,
                         [&](const Addresses& at, const int64_t* lines, int count) ML_INLINED {
                           line_by_line(
                               at, lines, count, columns, [](int64_t) {},
                               [&](const Item& entries) ML_INLINED { add(state, entries); });
                         });
      *states = state;
    } else {
      clear(states);
      for_included_lines(
          piece, [&](const Addresses& at, const int64_t* lines, int count) ML_INLINED {
            const Plane plane(job, at);
            const Plane plain(job, at, true);
            const int64_t plain_end = is_plain() ? columns.end : 0;
            const int at_once = vectors() == 1 ? count : kLinesAtOnce;
            for (int first = 0; first < count; first += at_once) {
              const int64_t* const end = lines + std::min(first + at_once, count);
              along_columns(plane, plain, plain_end, columns,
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
  }

  template <class State, class Add>
  [[gnu::noinline]] void reduce_pieces(State* states, const Add& add) const {
    if (is_one_piece()) return reduce_piece(states, whole, add);
    const bool by_rank = job.by_rank && sorted == nullptr && kShape != Shape::kColumns;
    const Pieces pieces(job, start[kMask], whole, by_rank);
    const int64_t width = vectors();
    const int64_t fitting = kMaxPartialBytes / (width * static_cast<int64_t>(sizeof(State)));
    const int64_t wave = threads == 1 ? 1 : std::max<int64_t>(fitting, 2 * int64_t{threads});
    std::vector<State> partial(std::min(wave, pieces.count()) * width);
    clear(states);
    for (int64_t first = 0; first < pieces.count(); first += wave) {
      const int64_t count = std::min(wave, pieces.count() - first);
      parallel_for(count, threads, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          reduce_piece(&partial[i * width], pieces[first + i], add);
        }
      });
      for (int64_t i = 0; i < count * width; ++i) states[i % width].merge(partial[i]);
    }
  }

  template <class Compute>
  ML_INLINE static void write(const Item& entries, double blank, const Compute& compute) {
    entries.put(kOut, entries.keep(convert<V>(compute(entries)), blank));
  }

  [[gnu::noinline]] void blank_lines(char* out, Range lines, Range columns, double blank) const {
    const Stream stream = job.streams[kOut];
    const int64_t line_step = job.plan.lines.step[kOut];
    if (line_step == columns.size() * stream.step) {  // they lie end to end
      columns = {columns.begin, columns.begin + lines.size() * columns.size()};
      lines.end = lines.begin + 1;
    }
    for (int64_t line = lines.begin; line < lines.end; ++line) {
      for_vectors(columns, [&](int64_t column, Span span) ML_INLINED {
        ml::put(out + line * line_step + column * stream.step, stream, span, V(blank));
      });
    }
  }

  template <class Compute>
  [[gnu::noinline]] void map_piece(const Piece& piece, double blank, const Compute compute) const {
    const Range columns = piece.columns;
    int64_t next = piece.lines.begin;  // the first line that is not written yet
    for_included_lines(piece, [&](const Addresses& at, const int64_t* lines, int count) ML_INLINED {
      const int64_t end = std::min(next + kBatch, piece.lines.end);
      const auto blank_up_to = [&](int64_t line) ML_INLINED {
        if (sorted == nullptr && next < line) blank_lines(at[kOut], {next, line}, columns, blank);
        next = line + 1;
      };
      line_by_line(at, lines, count, columns, blank_up_to,
                   [&](const Item& entries) ML_INLINED { write(entries, blank, compute); });
      blank_up_to(end);
      next = end == piece.lines.end ? piece.lines.begin : end;
    });
  }
};

}  // namespace ml
