// Pointwise losses, as terms for sum.h. kOther is the target and kExtra the positives' weight.
#include "sum.h"

namespace ml {
namespace {

// It begins as SumOptions does, which is how sum.h reads it.
ML_OPTIONS(LossOptions, is_mean, eps, loss, delta);

// In the order of LOSSES in pointwise_loss.py.
enum class Loss : uint8_t { kSquared, kAbsolute, kHuber, kBinary };

template <class E>
ML_INLINE Loss loss_of(const E& e) {
  return static_cast<Loss>(static_cast<int>(e.job().template options<LossOptions>().loss));
}

// The binary loss is (1 - target) softplus(x) + pos_weight target softplus(-x).
template <class V>
struct Logit {
  V x, tail;

  template <class E>
  ML_INLINE explicit Logit(const E& e) : x(e.keep(e.fetch(kX))), tail(exp(-abs(x))) {}
  ML_INLINE std::pair<V, V> softplus() const {
    const V rest = log1p(tail);
    return {max(x, V(0)) + rest, max(-x, V(0)) + rest};
  }
  ML_INLINE std::pair<V, V> sigmoid() const {
    const V large = V(1) / (V(1) + tail);
    const V small = tail * large;
    return {select(x < V(0), small, large), select(x < V(0), large, small)};
  }
};

template <class E, class V>
ML_INLINE V times_pos_weight(const E& e, V value) {
  return e.job().has(kExtra) ? value * e[kExtra] : value;
}

struct PointwiseLoss {
  template <class E>
  ML_INLINE static Doubles value(const E& e) {
    return widen(e.keep(of(e)));
  }

  template <class E>
  ML_INLINE static auto of(const E& e) {
    using V = decltype(e[kX]);
    const Loss loss = loss_of(e);
    const V target = e.fetch(kOther);
    if (loss == Loss::kBinary) {
      const auto [up, down] = Logit<V>(e).softplus();
      return (V(1) - target) * up + times_pos_weight(e, target) * down;
    }
    const V error = abs(e.fetch(kX) - target);
    if (loss == Loss::kSquared) return error * error;
    if (loss == Loss::kAbsolute) return error;
    const V quadratic = min(V(e.job().template options<LossOptions>().delta), error);
    return quadratic * (error - V(0.5) * quadratic);
  }

  template <class E, class V>
  ML_INLINE static V chain(const E& e, V from_above) {
    const Loss loss = loss_of(e);
    const V target = e.fetch(kOther);
    if (loss == Loss::kBinary) {
      const auto [up, down] = Logit<V>(e).sigmoid();
      return from_above * ((V(1) - target) * up - times_pos_weight(e, target) * down);
    }
    const V error = e.fetch(kX) - target;
    if (loss == Loss::kSquared) return from_above * (error + error);
    if (loss == Loss::kAbsolute) {
      return from_above * select(V(0) < error, V(1), select(error < V(0), V(-1), error));
    }
    const V delta = e.job().template options<LossOptions>().delta;
    return from_above * max(-delta, min(delta, error));
  }
};

const Registered<LossOptions> kLoss("loss", run<Sum<PointwiseLoss>>);
const Registered<LossOptions> kLossBackward("loss_backward", run<SumBackward<PointwiseLoss>>);

}  // namespace
}  // namespace ml
