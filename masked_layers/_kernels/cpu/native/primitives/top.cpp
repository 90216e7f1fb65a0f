// The positions of the k best entries along the one reduced axis, best first, and then -1.
// The sign is 1 for the largest, and -1 for the smallest.
#include <cmath>

#include "../traversal/schedule.h"
#include "../weights.h"

namespace ml {
namespace {

ML_OPTIONS(TopOptions, sign, k);

// The best entries that a slice has shown so far, in a heap with the worst of them on top.
class Shortlist {
 public:
  void restart(size_t size) { size_ = size, heap_.clear(); }

  // Returns what a later key must exceed, or NaN if that cannot be said.
  [[gnu::noinline]] double offer(double key, int64_t position) {
    const Entry entry{key, position};
    if (heap_.size() < size_) {
      heap_.push_back(entry);
      if (heap_.size() < size_) return std::numeric_limits<double>::quiet_NaN();
      std::make_heap(heap_.begin(), heap_.end());
    } else if (entry < heap_[0]) {
      size_t hole = 0;
      for (size_t child = 1; child < size_; hole = child, child = 2 * child + 1) {
        child += static_cast<size_t>(child + 1 < size_ && heap_[child] < heap_[child + 1]);
        if (!(entry < heap_[child])) break;
        heap_[hole] = heap_[child];
      }
      heap_[hole] = entry;
    }
    return heap_[0].key;
  }

  [[gnu::noinline]] void write(char* at, int64_t step) {
    std::sort(heap_.begin(), heap_.end());
    for (size_t i = 0; i < size_; ++i, at += step) {
      const int64_t position = i < heap_.size() ? heap_[i].position : -1;
      std::memcpy(at, &position, sizeof position);
    }
  }

 private:
  struct Entry {
    double key;
    int64_t position;

    // Whether it comes first: NaN, then the larger key, then the earlier position.
    bool operator<(const Entry& other) const {
      if (ML_LIKELY(key < other.key || key > other.key)) return key > other.key;
      const bool is_nan = std::isnan(key);
      return is_nan == std::isnan(other.key) ? position < other.position : is_nan;
    }
  };

  size_t size_ = 0;
  std::vector<Entry> heap_;
};

struct LocateTop {
  template <class G>
  using Shortlists = std::array<Shortlist, G::kIsRun ? 1 : kLanes>;

  // Offers each included entry of these columns that may beat its slice's list.
  template <class G>
  ML_INLINE static void search(const G& group, Range columns, Shortlists<G>& lists) {
    const Plane plane(group.job, group.start);
    const Doubles sign = group.template options<TopOptions>().sign;
    std::array<double, kLanes> bars;
    bars.fill(std::numeric_limits<double>::quiet_NaN());
    const auto consider = [&](int64_t line, int64_t column, Span span) ML_INLINED {
      const auto e = group.item(plane, line, column, span);
      const Doubles key = e.wide(kX) * sign;
      const Doubles bar = G::kIsRun ? Doubles(bars[0]) : bit_cast<Doubles>(bars);
      const auto keys = bit_cast<std::array<double, kLanes>>(key);
      uint32_t bits = bits_of(e.included & ~((key < bar) | (key == bar)));
      for (; bits != 0; bits &= bits - 1) {
        const int lane = __builtin_ctz(bits);
        const int slice = G::kIsRun ? 0 : lane;
        bars[slice] = lists[slice].offer(keys[lane], G::kIsRun ? column + lane : line);
      }
    };
    group.for_included_lines(
        group.whole, [&](const Addresses&, const int64_t* lines, int count) ML_INLINED {
          for (int i = 0; i < count; ++i) {
            for_vectors(columns,
                        [&](int64_t at, Span span) ML_INLINED { consider(lines[i], at, span); });
          }
        });
  }

  template <class G>
  ML_INLINE static void run(const G& group) {
    const Plan& plan = group.job.plan;
    const Range columns = group.whole.columns;
    Shortlists<G> lists;
    for (int v = 0; v < group.vectors(); ++v) {
      for (Shortlist& list : lists)
        list.restart(static_cast<size_t>(group.template options<TopOptions>().k));
      const int64_t first = int64_t{v} * kLanes;
      const Range own = G::kIsRun ? columns : Range{first, std::min(first + kLanes, columns.end)};
      search(group, own, lists);
      for (int64_t slice = 0; slice < (G::kIsRun ? 1 : own.size()); ++slice) {
        lists[slice].write(group.start[kOut] + (first + slice) * plan.columns.step[kOut],
                           (G::kIsRun ? plan.columns : plan.lines).step[kOut]);
      }
    }
  }
};

const Registered<TopOptions> kLocateTop("locate_top", run<LocateTop>);

}  // namespace
}  // namespace ml
