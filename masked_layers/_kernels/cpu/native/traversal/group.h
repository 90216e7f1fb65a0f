// What a kernel is written against: a group of slices, which it reduces and maps as often as it
// needs while they are in the cache. The loops themselves are in the files that this includes.
#pragma once

#include "in_pieces.h"
#include "map.h"

namespace ml {

// For operands with one value for each slice, which may hold more than the kernel's vectors do.
Doubles load_exactly(const char* at, Stream stream, int count, bool is_double);
void put_exactly(char* at, Stream stream, int count, Doubles value);

template <class V, Shape kShape>
struct Group : Slices<V, kShape> {
  using Base = Slices<V, kShape>;
  using Base::job;
  using Base::kIsRun;
  using Base::start;
  using typename Base::Item;

  // One T for each vector of slices.
  template <class T>
  using PerSlice = std::array<T, Base::kMaxVectors>;

  template <class Options>
  ML_INLINE Options options() const {
    return job.template options<Options>();
  }

  // Reads an operand that has one value for each slice.
  ML_INLINE Doubles get(Slot slot, int vector) const {
    if (kIsRun && ML_LIKELY(job.streams[slot].dtype == Dtype::kFloat32)) {
      return read<float>(start[slot]);
    }
    return load_exactly(address(slot, vector), job.streams[slot], span(vector).count, kIsDouble<V>);
  }

  // Writes one.
  ML_INLINE void put(Slot slot, int vector, Doubles value) const {
    const Stream stream = job.streams[slot];
    if (kIsRun && ML_LIKELY(stream.dtype == Dtype::kFloat32)) {
      const auto rounded = static_cast<float>(value.low[0]);
      std::memcpy(start[slot], &rounded, sizeof rounded);
    } else {
      put_exactly(address(slot, vector), stream, span(vector).count, value);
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
    if constexpr (kIsRun) {
      states[0] = merge_lanes(reduce_run<State>(add));
    } else {
      reduce_in_pieces<Base>(*this, states.data(), add);
    }
    return states;
  }

  // Writes compute(entries) to kOut where included, and `blank` elsewhere.
  template <class Compute>
  ML_INLINE void map(double blank, const Compute& compute) const {
    if constexpr (kIsRun && !kIsDouble<V>) {
      if (is_one_plain_line(*this) && is_line_included()) {
        return along_plain_line(*this, [&](const Item& e) ML_INLINED { write(e, blank, compute); });
      }
    }
    map_in_pieces<Base>(*this, blank, compute);
  }

 private:
  ML_INLINE char* address(Slot slot, int vector) const {
    return start[slot] + int64_t{vector} * kLanes * job.streams[slot].step;
  }
  ML_INLINE Span span(int vector) const {
    return kIsRun ? Span(1) : this->whole.columns.span_at(int64_t{vector} * kLanes);
  }
  ML_INLINE bool is_line_included() const {
    return !job.masks_whole_lines() || includes(job, start[kMask]);
  }

  template <class State, class Add>
  ML_INLINE State reduce_run(const Add& add) const {
    if constexpr (!kIsDouble<V>) {
      if (is_one_plain_line(*this)) {
        State state = State::empty();
        if (is_line_included()) {
          along_plain_line(*this, [&](const Item& e) ML_INLINED { add(state, e); });
        }
        return state;
      }
    }
    State state;  // apart, so that the one above stays in registers
    reduce_in_pieces<Base>(*this, &state, add);
    return state;
  }
};

}  // namespace ml
