// Products, which overflow only if their result does.
#include "../traversal/schedule.h"
#include "../weights.h"

namespace ml {
namespace {

// The product of the factors that are not 0 is `part * kUnit ^ units`.
struct Factors {
  static constexpr double kUnit = 0x1p400;
  Doubles part, units;
  Count zeros;

  ML_INLINE static Factors empty() { return {1, 0, Count::empty()}; }
  ML_INLINE void multiply(Doubles factor) {
    part = part * factor;
    const Mask is_large = Doubles(kUnit) < abs(part);
    const Mask is_small = abs(part) < Doubles(1 / kUnit);
    if (ML_LIKELY(!any(is_large | is_small))) return;
    part =
        part * select(is_large, Doubles(1 / kUnit), select(is_small, Doubles(kUnit), Doubles(1)));
    units = units + select(is_large, Doubles(1), select(is_small, Doubles(-1), Doubles(0)));
  }
  ML_INLINE void merge(const Factors& other) {
    multiply(other.part);
    units = units + other.units;
    zeros.merge(other.zeros);
  }
  // `value * kUnit ^ units`. Five steps leave float64's range from anywhere.
  ML_INLINE Doubles in_units(Doubles value) const {
    for (int step = 0; step < 5 && any(Doubles(step) < abs(units)); ++step) {
      value = value * select(Doubles(step) < units, Doubles(kUnit),
                             select(units < Doubles(-step), Doubles(1 / kUnit), Doubles(1)));
    }
    return value;
  }
  template <class Function>
  ML_INLINE Factors each(Function function) const {
    return {function(part), function(units), zeros.each(function)};
  }
};

template <class G>
ML_INLINE auto factors_of(const G& group) {
  return group.template reduce<Factors>([](Factors& state, const auto& e) ML_INLINED {
    e.look_ahead(kX);
    const Doubles x = e.wide(kX);
    const Mask is_zero = x == Doubles(0);
    state.multiply(select(e.included & ~is_zero, x, Doubles(1)));
    state.zeros.add(e.included & is_zero);
  });
}

struct Product {
  template <class G>
  ML_INLINE static void run(const G& group) {
    const auto states = factors_of(group);
    for (int v = 0; v < group.vectors(); ++v) {
      const Doubles gate = select(states[v].zeros.value() == Doubles(0), Doubles(1), Doubles(0));
      group.put(kOut, v, states[v].in_units(states[v].part * gate));
    }
  }
};

// An entry's slope is the product of the others.
struct ProductBackward {
  template <class G>
  ML_INLINE static void run(const G& group) {
    const auto states = factors_of(group);
    PerSlice<G, Doubles> at_zero;
    PerSlice<G, Doubles> elsewhere;
    for (int v = 0; v < group.vectors(); ++v) {
      const Doubles scaled = group.get(kGrad, v) * states[v].part;
      const Doubles zeros = states[v].zeros.value();
      at_zero[v] = scaled * select(zeros == Doubles(1), Doubles(1), Doubles(0));
      elsewhere[v] = scaled * select(zeros == Doubles(0), Doubles(1), Doubles(0));
    }
    group.map(0, [&](const auto& e) ML_INLINED {
      const Doubles x = e.wide(kX);
      const int v = e.vector;
      return states[v].in_units(select(x == Doubles(0), at_zero[v], elsewhere[v] / x));
    });
  }
};

const Registered<> kProduct("product", run<Product>);
const Registered<> kProductBackward("product_backward", run<ProductBackward>);

}  // namespace
}  // namespace ml
