// Sorting lines by segment, after which every kernel reduces a segment as it would an axis.
#pragma once

#include <memory>
#include <numeric>

#include "../job.h"
#include "../threads.h"

namespace ml {

// Each segment has two buckets: its included lines in their order, and a share of the excluded
// ones, for which it writes the zero gradients.
class Segments {
 public:
  explicit Segments(const Job& job)
      : job_(job),
        count_(job.plan.kept.last().size),
        length_(job.plan.lines.size),
        lines_(new int64_t[job.plan.kept.size / count_ * length_]),
        bounds_(2 * job.plan.kept.size + 1) {
    parallel_for(job.plan.kept.size / count_, job.threads, [this](int64_t begin, int64_t end) {
      std::vector<int64_t> buckets(length_);
      for (int64_t sequence = begin; sequence < end; ++sequence) sort(sequence, buckets);
    });
  }

  const int64_t* lines() const { return lines_.get(); }
  Range included(int64_t segment) const { return {bounds_[2 * segment], bounds_[2 * segment + 1]}; }
  Range excluded(int64_t segment) const {
    return {bounds_[2 * segment + 1], bounds_[2 * segment + 2]};
  }

 private:
  bool includes_any(const char* mask) const {
    if (job_.masks_whole_lines()) return includes(job_, mask);
    const Stream& stream = job_.streams[kMask];
    const Range columns{0, job_.plan.columns.size};
    for (int64_t at = 0; at < columns.end; at += kLanes) {
      if (any(load_mask(job_, mask + at * stream.step, stream, columns.span_at(at)))) return true;
    }
    return false;
  }

  ML_LOOP void sort(int64_t sequence, std::vector<int64_t>& buckets) {
    const Addresses at = job_.plan.kept.find(job_.start, sequence * count_);
    const Axis& lines = job_.plan.lines;
    int64_t* const ends = &bounds_[2 * sequence * count_ + 1];
    int64_t segment = 0;
    for (int64_t line = 0; line < length_; ++line) {
      const auto index = read<int64_t>(at[kOther] + line * lines.step[kOther]);
      const bool is_valid = static_cast<uint64_t>(index) < static_cast<uint64_t>(count_);
      const bool is_included = includes_any(at[kMask] + line * lines.step[kMask]);
      if (!is_valid && is_included) job_.fault = kBadIndex;
      segment = is_valid ? index : segment;
      buckets[line] = 2 * segment + (is_valid && is_included ? 0 : 1);
      ++ends[buckets[line]];
    }
    // Each bucket's start, which filling moves to its end.
    std::exclusive_scan(ends, ends + 2 * count_, ends, sequence * length_);
    for (int64_t line = 0; line < length_; ++line) lines_[ends[buckets[line]]++] = line;
  }

  const Job& job_;
  int64_t count_, length_;
  std::unique_ptr<int64_t[]> lines_;
  std::vector<int64_t> bounds_;
};

}  // namespace ml
