// The commonest sums, without weights and of at most float32, in loops with nothing left to decide.
// Each slice's entries meet in the order of the general traversals, so the bits are the same.
#pragma once

#include "../states.h"
#include "../traversal/schedule.h"
#include "sum.h"

namespace ml {

template <Access kAccess>
ML_INLINE Doubles load_wide(const char* at, Span span) {
  if (kAccess == Access::kFloat32 && span.count == kLanes) return load_widened(at);
  return widen(load<Floats>(at, {0, static_cast<Dtype>(kAccess), kAccess}, span));
}

ML_INLINE Doubles finish_sum(const SumOptions& options, Doubles total, Doubles count) {
  return options.is_mean != 0 ? if_weighted(count, total / (count + Doubles(options.eps))) : total;
}

// Pooling: the loop order of across_lines.h, with one count for all columns.
template <Access kAccess>
struct PlainRowSums {
  static constexpr int64_t kBytes = kAccess == Access::kFloat32 ? 4 : 2;

  template <int kLines>
  ML_INLINE static void add(Doubles* totals, const char* x, int64_t step, const int64_t* lines,
                            Range columns) {
    const char* rows[kLines];
    const char* later[kLines];
    for (int i = 0; i < kLines; ++i) {
      rows[i] = x + lines[i] * step;
      later[i] = x + lines[i + kLines] * step;
    }
    const auto add_vector = [&](int64_t column, Span span) ML_INLINED {
      Doubles total = totals[column / kLanes];
#pragma GCC unroll 8
      for (int i = 0; i < kLines; ++i) {
        total = total + load_wide<kAccess>(rows[i] + column * kBytes, span);
      }
      totals[column / kLanes] = total;
    };
    constexpr int64_t kInCacheLine = std::max<int64_t>(64 / kBytes, kLanes);
    int64_t column = 0;
    for (; column + kInCacheLine <= columns.end; column += kInCacheLine) {
#pragma GCC unroll 8
      for (int i = 0; i < kLines; ++i) __builtin_prefetch(later[i] + column * kBytes);
#pragma GCC unroll 4
      for (int64_t at = 0; at < kInCacheLine; at += kLanes) add_vector(column + at, Span(kLanes));
    }
    for (; column < columns.end; column += kLanes) add_vector(column, columns.span_at(column));
  }

  template <class G>
  ML_INLINE static void run(const G& group) {
    constexpr int kLinesAtOnce = 4;
    PerSlice<G, Doubles> totals;
    std::fill_n(totals.begin(), group.vectors(), Doubles(0));
    const int64_t step = group.job.plan.lines.step[kX];
    double count = 0;
    group.for_included_lines(
        group.whole, [&](const Addresses& at, const int64_t* lines, int listed) ML_INLINED {
          int i = 0;
          for (; i + kLinesAtOnce <= listed; i += kLinesAtOnce) {
            add<kLinesAtOnce>(totals.data(), at[kX], step, lines + i, group.whole.columns);
          }
          for (; i < listed; ++i)
            add<1>(totals.data(), at[kX], step, lines + i, group.whole.columns);
          count += listed;
        });
    const auto options = group.template options<SumOptions>();
    for (int v = 0; v < group.vectors(); ++v) {
      group.put(kOut, v, finish_sum(options, totals[v], count));
    }
  }
};

// Slices of one float32 line under a bool mask, four side by side: the additions within one slice
// have to wait for each other. With kSharesMask, as for channels first, the mask is read once.
template <bool kSharesMask>
struct PlainRunSums {
  static constexpr int kSlices = 4;

  ML_INLINE static void add_slices(const Job& job, const Addresses& at, int64_t count) {
    const Axis& kept = job.plan.kept.last();
    const char* x[kSlices];
    const char* mask[kSlices];
    Total<Floats> totals[kSlices];
    Count counts[kSlices];
    for (int64_t i = 0; i < kSlices; ++i) {  // the last stands in for those that are missing
      x[i] = at[kX] + std::min(i, count - 1) * kept.step[kX];
      mask[i] = at[kMask] + std::min(i, count - 1) * kept.step[kMask];
      totals[i] = Total<Floats>::empty();
      counts[i] = Count::empty();
    }
    const auto add_vector = [&](int64_t column, Span span) ML_INLINED {
      const Mask first = load_bools(mask[0] + column, span);
      if (kSharesMask && !any(first)) return;
#pragma GCC unroll 4
      for (int i = 0; i < kSlices; ++i) {
        const char* const values = x[i] + column * sizeof(float);
        const Mask included = kSharesMask ? first : load_bools(mask[i] + column, span);
        __builtin_prefetch(values + kSlices * kept.step[kX]);
        totals[i].add(kSharesMask ? select(included, load_wide<Access::kFloat32>(values, span), 0)
                                  : widen(select(included, load_floats(values, span), 0)));
        if (i == 0 || !kSharesMask) counts[i].add(included);
      }
    };
    const Range columns{0, job.plan.columns.size};
    int64_t column = 0;
    for (; column + kLanes <= columns.end; column += kLanes) add_vector(column, Span(kLanes));
    if (column < columns.end) add_vector(column, columns.span_at(column));

    std::array<double, kLanes> sums{};
    std::array<double, kLanes> sizes{};
#pragma GCC unroll 4
    for (int i = 0; i < kSlices; ++i) {
      sums[i] = merge_lanes(totals[i]).sum.low[0];
      sizes[i] = i > 0 && kSharesMask ? sizes[0] : merge_lanes(counts[i]).lanes[0];
    }
    const Doubles results =
        finish_sum(job.options<SumOptions>(), bit_cast<Doubles>(sums), bit_cast<Doubles>(sizes));
    const Stream out = Stream::of(job.streams[kOut].dtype, kept.step[kOut]);
    put_exactly(at[kOut], out, static_cast<int>(count), results);
  }

  ML_LOOP static void add_tiles(const Job& job, int64_t begin, int64_t end) {
    const Axis& kept = job.plan.kept.last();
    const int64_t tiles = divide_up(kept.size, kSlices);
    while (begin < end) {
      int64_t first = begin % tiles * kSlices;
      Addresses at = job.plan.kept.find(job.start, begin / tiles * kept.size + first);
      for (; begin < end && first < kept.size; ++begin, first += kSlices) {
        add_slices(job, at, std::min<int64_t>(kSlices, kept.size - first));
        advance(at, kept, kSlices);
      }
    }
  }

  static void run(const Job& job) {
    const int64_t slices = job.plan.kept.last().size;
    parallel_for(job.plan.kept.size / slices * divide_up(slices, kSlices), job.threads,
                 [&](int64_t begin, int64_t end) { add_tiles(job, begin, end); });
  }
};

// Whether one of those took the job.
inline bool run_plain_sum(const Job& job) {
  const Plan& plan = job.plan;
  if (plan.is_double != 0 || job.has(kWeights) || plan.planes.size > plan.piece_planes ||
      plan.lines.size > plan.piece_lines || plan.columns.size > plan.piece_columns) {
    return false;
  }
  const Access access = job.streams[kX].access;
  if (plan.reduces_columns != 0) {
    if (access != Access::kFloat32 || job.streams[kMask].access != Access::kBool || job.by_rank ||
        plan.lines.size > 1 || plan.kept.last().size < 2) {
      return false;
    }
    plan.kept.last().step[kMask] == 0 ? PlainRunSums<true>::run(job)
                                      : PlainRunSums<false>::run(job);
    return true;
  }
  if (!job.masks_whole_lines() || plan.columns.size < kLanes) return false;
  switch (access) {
    case Access::kFloat32: run_as<PlainRowSums<Access::kFloat32>, Floats, Shape::kRows>(job); break;
    case Access::kFloat16: run_as<PlainRowSums<Access::kFloat16>, Floats, Shape::kRows>(job); break;
    case Access::kBFloat16:
      run_as<PlainRowSums<Access::kBFloat16>, Floats, Shape::kRows>(job);
      break;
    default: return false;
  }
  return true;
}

}  // namespace ml
