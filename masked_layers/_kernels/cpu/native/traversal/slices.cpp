// The parts of the traversals that do not depend on the kernel, and so are compiled once.
#include "group.h"

namespace ml {

ML_LOOP int list_lines(const Job& job, const int64_t* sorted, const char* mask, Range batch,
                       int64_t* lines) {
  int count = 0;
  if (sorted != nullptr || !job.masks_whole_lines()) {
    for (int64_t at = batch.begin; at < batch.end; ++at) {
      lines[count++] = sorted != nullptr ? sorted[at] : at;
    }
  } else {
    const Stream& stream = job.mask_over_lines;
    for (int64_t first = batch.begin; first < batch.end; first += 64) {
      uint64_t bits = 0;
      for (int64_t at = first; at < std::min(first + 64, batch.end); at += kLanes) {
        const Mask included = load_mask(job, mask + at * stream.step, stream, batch.span_at(at));
        bits |= uint64_t{bits_of(included)} << (at - first);
      }
      for (; bits != 0; bits &= bits - 1) lines[count++] = first + __builtin_ctzll(bits);
    }
  }
  std::fill_n(lines + count, kLinesAhead, count == 0 ? 0 : lines[count - 1]);
  return count;
}

ML_LOOP Doubles load_exactly(const char* at, Stream stream, int count, bool is_double) {
  const bool is_wide =
      is_double || stream.dtype == Dtype::kFloat64 || stream.dtype == Dtype::kInt64;
  return is_wide ? load<Doubles>(at, stream, Span(count))
                 : widen(load<Floats>(at, stream, Span(count)));
}

ML_LOOP void put_exactly(char* at, Stream stream, int count, Doubles value) {
  if (stream.dtype == Dtype::kFloat64 || stream.dtype == Dtype::kInt64) {
    put(at, stream, Span(count), value);
  } else {
    put(at, stream, Span(count), narrow(value));
  }
}

void reduce_in_waves(const Reduction& reduction, const Pieces& pieces, int threads, void* states) {
  constexpr int64_t kMaxPartialBytes = 1 << 18;
  const int64_t bytes = reduction.width * reduction.state_bytes;
  const int64_t wave = threads == 1 ? 1 : std::max(kMaxPartialBytes / bytes, 2 * int64_t{threads});
  std::vector<Floats> storage(std::min(wave, pieces.count()) * bytes / sizeof(Floats));
  char* const partial = reinterpret_cast<char*>(storage.data());
  for (int64_t first = 0; first < pieces.count(); first += wave) {
    const int64_t count = std::min(wave, pieces.count() - first);
    parallel_for(count, threads, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        reduction.reduce(reduction.context, partial + i * bytes, pieces[first + i]);
      }
    });
    for (int64_t i = 0; i < count; ++i)
      reduction.merge(states, partial + i * bytes, reduction.width);
  }
}

ML_LOOP void blank_lines(const Job& job, char* out, Range lines, Range columns, double blank) {
  const Stream stream = job.streams[kOut];
  const int64_t line_step = job.plan.lines.step[kOut];
  if (line_step == columns.size() * stream.step) {  // they lie end to end
    columns = {columns.begin, columns.begin + lines.size() * columns.size()};
    lines.end = lines.begin + 1;
  }
  for (int64_t line = lines.begin; line < lines.end; ++line) {
    char* const start = out + line * line_step;
    for_vectors(columns, [&](int64_t column, Span span) ML_INLINED {
      if (stream.dtype == Dtype::kFloat64) {
        put(start + column * stream.step, stream, span, Doubles(blank));
      } else {
        put(start + column * stream.step, stream, span, Floats(blank));
      }
    });
  }
}

}  // namespace ml
