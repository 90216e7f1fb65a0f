// The softmax, its logarithm, logsumexp, and the negative log-likelihood of the labels in kOther.
#include "../traversal/schedule.h"
#include "../weights.h"

namespace ml {
namespace {

ML_OPTIONS(SoftmaxOptions, is_log);

// Each slice's largest entry, and the sum of exp(x - largest).
template <class G>
class Partition {
  using V = typename G::Vector;

 public:
  // With `is_written`, kOut will be mapped, and holds the powers meanwhile if it is wide enough.
  ML_INLINE Partition(const G& group, bool is_written)
      : are_stored_(is_written && group.job.streams[kOut].dtype ==
                                      (kIsDouble<V> ? Dtype::kFloat64 : Dtype::kFloat32)),
        largest_(group.template reduce<Largest<V>>([](Largest<V>& state, const auto& e) ML_INLINED {
          state.merge({e.keep(e.fetch(kX), -kInfinity)});
        })),
        sums_(group.template reduce<Total<V>>([this](Total<V>& total, const auto& e) ML_INLINED {
          const V power = compute_power(e);
          if (are_stored_) e.put(kOut, power);
          total.add(widen(e.keep(power)));
        })) {}

  ML_INLINE V largest(int vector) const { return largest_[vector].value; }
  // 0 for an empty slice, and NaN if the largest is infinite or any entry is NaN.
  ML_INLINE Doubles sum(int vector) const { return sums_[vector].value(); }
  ML_INLINE V power(const typename G::Item& e) const {
    return are_stored_ ? e[kOut] : compute_power(e);
  }

 private:
  ML_INLINE V compute_power(const typename G::Item& e) const {
    return exp(e.keep(e[kX] - largest(e.vector)));
  }

  bool are_stored_;
  PerSlice<G, Largest<V>> largest_;
  PerSlice<G, Total<V>> sums_;
};

// Writes the softmax, times kGrad if there is one, which makes it the gradient of logsumexp. With
// labels, 1 is first taken off at each, which makes it that of the likelihood.
struct Softmax {
  template <class G>
  ML_INLINE static void run(const G& group) {
    using V = typename G::Vector;
    const Partition<G> partition(group, true);
    const bool has_labels = group.job.has(kOther);
    PerSlice<G, V> factors;
    PerSlice<G, V> grads;
    PerSlice<G, Doubles> labels;
    for (int v = 0; v < group.vectors(); ++v) {
      grads[v] = group.job.has(kGrad) ? convert<V>(group.get(kGrad, v)) : V(1);
      factors[v] = grads[v] / convert<V>(partition.sum(v));
      labels[v] = has_labels ? group.get(kOther, v) : Doubles(-1);
    }
    group.map(0, [&](const auto& e) ML_INLINED {
      const V share = partition.power(e) * factors[e.vector];
      if (!has_labels) return share;
      return select(G::position(e) == labels[e.vector], share - grads[e.vector], share);
    });
  }
};

struct LogSoftmax {
  template <class G>
  ML_INLINE static void run(const G& group) {
    using V = typename G::Vector;
    const Partition<G> partition(group, false);
    PerSlice<G, V> logs;
    for (int v = 0; v < group.vectors(); ++v) logs[v] = convert<V>(log<V>(partition.sum(v)));
    group.map(-kInfinity, [&](const auto& e) ML_INLINED {
      return (e[kX] - partition.largest(e.vector)) - logs[e.vector];
    });
  }
};

// kX is the result of the forward pass.
struct SoftmaxBackward {
  template <class G>
  ML_INLINE static void run(const G& group) {
    using V = typename G::Vector;
    const bool is_log = group.template options<SoftmaxOptions>().is_log != 0;
    const auto totals =
        group.template reduce<Total<V>>([is_log](Total<V>& total, const auto& e) ML_INLINED {
          total.add(widen(e.keep(is_log ? e.fetch(kGrad) : e.fetch(kGrad) * e.fetch(kX))));
        });
    PerSlice<G, V> sums;
    for (int v = 0; v < group.vectors(); ++v) sums[v] = convert<V>(totals[v].value());
    group.map(0, [&](const auto& e) ML_INLINED {
      if (is_log) return e[kGrad] - exp(e.keep(e[kX])) * sums[e.vector];
      return e[kX] * (e[kGrad] - sums[e.vector]);
    });
  }
};

struct LogSumExp {
  template <class G>
  ML_INLINE static void run(const G& group) {
    using V = typename G::Vector;
    const auto peaks = group.template reduce<Peak<V>>([](Peak<V>& peak, const auto& e)
                                                          ML_INLINED { peak.add(e, e.fetch(kX)); });
    const auto sums =
        group.template reduce<Total<V>>([&peaks](Total<V>& total, const auto& e) ML_INLINED {
          total.add(widen(e.keep(exp(e.keep(e[kX] - peaks[e.vector].largest.value)))));
        });
    for (int v = 0; v < group.vectors(); ++v) {
      const Doubles peak = widen(peaks[v].value());
      const Mask is_finite = abs(peak) < Doubles(kInfinity);
      group.put(kOut, v, select(is_finite, peak + log<V>(sums[v].value()), peak));
    }
  }
};

// For kRun groups of one line, under a mask of whole lines.
struct NegativeLogLikelihood {
  template <class G>
  ML_INLINE static void run(const G& group) {
    using V = typename G::Vector;
    const Job& job = group.job;
    if (!includes(job, group.start[kMask])) return group.put(kOut, 0, 0);
    const auto label = read<int64_t>(group.start[kOther]);
    if (label < 0 || label >= group.whole.columns.end) {
      job.fault = kBadIndex;
      return;
    }
    const Partition<G> partition(group, false);
    const V chosen = group.item({job, group.start}, 0, label, Span(1))[kX];
    group.put(kOut, 0, (widen(partition.largest(0)) - widen(chosen)) + log<V>(partition.sum(0)));
  }
};

const Registered<> kSoftmax("softmax", run<Softmax>);
const Registered<> kLogSoftmax("log_softmax", run<LogSoftmax>);
const Registered<> kLogsumexp("logsumexp", run<LogSumExp>);
const Registered<> kNegativeLogLikelihood("negative_log_likelihood",
                                          run_shape<NegativeLogLikelihood, Shape::kRun>);
const Registered<SoftmaxOptions> kSoftmaxBackward("softmax_backward", run<SoftmaxBackward>);

}  // namespace
}  // namespace ml
