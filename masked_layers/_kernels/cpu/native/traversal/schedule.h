// Sharing a job's slices out into groups, and the groups among the threads.
#pragma once

#include <optional>

#include "../registry.h"
#include "group.h"
#include "segments.h"

namespace ml {

struct Schedule {
  int64_t block;       // columns in a group
  int64_t blocks;      // groups for each kept index
  int across, within;  // threads over the groups, and inside each
  const Segments* segments;

  Schedule(const Job& job, int64_t max_vectors, const Segments* sorted)
      : block(job.plan.columns.size), segments(sorted) {
    const Plan& plan = job.plan;
    const int64_t pieces = divide_up(plan.planes.size, plan.piece_planes) *
                           divide_up(plan.lines.size, plan.piece_lines) *
                           divide_up(plan.columns.size, plan.piece_columns);
    if (plan.reduces_columns == 0) {
      // Slices in different columns never meet, so the threads may decide where those are cut.
      const int64_t vectors = divide_up(plan.columns.size, kLanes);
      const int64_t for_threads = pieces < job.threads ? divide_up(job.threads, plan.kept.size) : 1;
      block = kLanes * divide_up(vectors, std::max(divide_up(vectors, max_vectors), for_threads));
    }
    blocks = divide_up(plan.columns.size, block);
    const int64_t groups = plan.kept.size * blocks;
    const bool has_few_groups = groups < 4 * int64_t{job.threads} && pieces > groups;
    across = has_few_groups ? 1 : job.threads;
    within = has_few_groups ? job.threads : 1;
  }
};

template <class Kernel, class G>
ML_LOOP void run_groups(const Job& job, const Schedule& schedule, Range numbers) {
  const Plan& plan = job.plan;
  const Axis& innermost = plan.kept.last();
  const int64_t blocks = G::kIsRun ? 1 : schedule.blocks;
  G group{{job,
           {},
           {{0, plan.planes.size}, {0, plan.lines.size}, {0, plan.columns.size}},
           schedule.within}};
  int64_t steps_left = 0;  // along the innermost kept axis
  for (int64_t number = numbers.begin; number < numbers.end; ++number, --steps_left) {
    const int64_t kept = blocks == 1 ? number : number / blocks;
    if (ML_UNLIKELY(steps_left <= 0)) {
      group.start = plan.kept.find(job.start, kept);
      steps_left = blocks == 1 ? innermost.size - kept % innermost.size : 0;
    } else {
      advance(group.start, innermost, 1);
    }
    if (blocks != 1) {
      const int64_t first = number % blocks * schedule.block;
      advance(group.start, plan.columns, first);
      group.whole.columns.end = std::min(schedule.block, plan.columns.size - first);
    }
    if (!G::kIsRun && schedule.segments != nullptr) {
      group.sorted = schedule.segments->lines();
      group.whole.lines = schedule.segments->included(kept);
      group.spare = schedule.segments->excluded(kept);
    }
    Kernel::run(group);
  }
}

template <class Kernel, class V, Shape kShape>
void run_as(const Job& job) {
  using G = Group<V, kShape>;
  std::optional<Segments> segments;
  if (job.plan.has_segments != 0) segments.emplace(job);
  const Schedule schedule(job, G::kMaxVectors, segments ? &*segments : nullptr);
  parallel_for(
      job.plan.kept.size * schedule.blocks, schedule.across,
      [&](int64_t begin, int64_t end) { run_groups<Kernel, G>(job, schedule, {begin, end}); });
}

template <class Kernel, Shape kShape>
void run_shape(const Job& job) {
  if (job.plan.is_double != 0) return run_as<Kernel, Doubles, kShape>(job);
  run_as<Kernel, Floats, kShape>(job);
}

template <class Kernel>
void run(const Job& job) {
  if (job.plan.reduces_columns != 0) return run_shape<Kernel, Shape::kRun>(job);
  if (job.masks_whole_lines()) return run_shape<Kernel, Shape::kRows>(job);
  run_shape<Kernel, Shape::kColumns>(job);
}

}  // namespace ml
