// Loops on torch's own pool of threads. A second pool would fight it for the cores.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <new>
#include <vector>

namespace ml {

// Entry points of the OpenMP runtime that torch has loaded. GNU's, LLVM's and Intel's have both.
struct Pool {
  void (*run_team)(void (*)(void*), void*, unsigned, unsigned) = nullptr;  // GOMP_parallel
  int (*thread_number)() = nullptr;                                        // omp_get_thread_num
};

inline Pool pool;

// Each thread starts on a share of its own, which stays in its cache from call to call, and then
// helps the others, since samples differ in length.
class SharedLoop {
 public:
  using Body = void (*)(const void* context, int64_t begin, int64_t end);

  SharedLoop(int64_t count, int threads, Body body, const void* context)
      : shares_(threads),
        chunk_(std::max<int64_t>(1, count / threads / kChunksPerShare)),
        body_(body),
        context_(context) {
    for (int thread = 0; thread < threads; ++thread) {
      shares_[thread].next = count * thread / threads;
      shares_[thread].end = count * (thread + 1) / threads;
    }
  }

  void run() {
    pool.run_team([](void* loop) { static_cast<SharedLoop*>(loop)->work(); }, this, shares_.size(),
                  0);
    if (is_out_of_memory_) throw std::bad_alloc();
  }

 private:
  static constexpr int kChunksPerShare = 8;

  struct alignas(64) Share {
    std::atomic<int64_t> next;
    int64_t end;
  };

  void work() try {
    const size_t own = pool.thread_number();
    for (size_t turn = 0; turn < shares_.size(); ++turn) {
      Share& share = shares_[(own + turn) % shares_.size()];
      for (int64_t at = share.next.fetch_add(chunk_); at < share.end;
           at = share.next.fetch_add(chunk_)) {
        body_(context_, at, std::min(at + chunk_, share.end));
      }
    }
  } catch (const std::bad_alloc&) {
    is_out_of_memory_ = true;
  }

  std::vector<Share> shares_;
  int64_t chunk_;
  Body body_;
  const void* context_;
  std::atomic<bool> is_out_of_memory_ = false;
};

[[gnu::noinline]] inline void share_out(int64_t count, int threads, SharedLoop::Body body,
                                        const void* context) {
  if (threads > 1 && count > 1) {
    SharedLoop(count, threads, body, context).run();
  } else {
    body(context, 0, count);
  }
}

// Calls body(begin, end) on ranges that cover [0, count).
template <class Body>
void parallel_for(int64_t count, int threads, const Body& body) {
  const auto call = [](const void* context, int64_t begin, int64_t end) {
    (*static_cast<const Body*>(context))(begin, end);
  };
  share_out(count, threads, call, &body);
}

}  // namespace ml
