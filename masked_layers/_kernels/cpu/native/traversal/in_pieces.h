// Loop order: waves of pieces, then the pieces of a wave on all threads, then each piece's own.
//
// A few long slices would leave threads idle, so they are cut as pieces.h says. The pieces' states
// are merged in order, whichever thread made them. Waves bound the memory that those states take.
#pragma once

#include "../threads.h"
#include "across_lines.h"
#include "along_lines.h"

namespace ml {

template <class S, class State, class Add>
ML_INLINE void reduce_piece(const S& slices, State* states, const Piece& piece, const Add& add) {
  if constexpr (S::kIsRun) {
    reduce_along(slices, states, piece, add);
  } else {
    reduce_across(slices, states, piece, add);
  }
}

// What the waves need of a reduction. It is no template, so that they are compiled once.
struct Reduction {
  int64_t state_bytes, width;  // a piece has `width` states
  const void* context;
  void (*reduce)(const void* context, void* states, const Piece& piece);
  void (*merge)(void* states, const void* others, int64_t width);
};

void reduce_in_waves(const Reduction& reduction, const Pieces& pieces, int threads, void* states);

template <class State>
ML_LOOP void merge_states(void* states, const void* others, int64_t width) {
  for (int64_t i = 0; i < width; ++i) {
    static_cast<State*>(states)[i].merge(static_cast<const State*>(others)[i]);
  }
}

template <class S, class State, class Add>
[[gnu::noinline]] void reduce_in_pieces(const S& slices, State* states, const Add& add) {
  if (slices.is_one_piece()) return reduce_piece(slices, states, slices.whole, add);
  const Job& job = slices.job;
  const bool by_rank = job.by_rank && slices.sorted == nullptr && (S::kIsRun || S::kIsRows);
  const auto reduce = [&](void* into, const Piece& piece) {
    reduce_piece(slices, static_cast<State*>(into), piece, add);
  };
  const Reduction reduction{sizeof(State), slices.vectors(), &reduce,
                            [](const void* context, void* into, const Piece& piece) {
                              (*static_cast<decltype(&reduce)>(context))(into, piece);
                            },
                            merge_states<State>};
  for (int vector = 0; vector < slices.vectors(); ++vector) states[vector] = State::empty();
  reduce_in_waves(reduction, Pieces(job, slices.start[kMask], slices.whole, by_rank),
                  slices.threads, states);
}

}  // namespace ml
