// Weighted sums and means.
#include "plain_sums.h"

namespace ml {
namespace {

void sum(const Job& job) {
  if (!run_plain_sum(job)) run<Sum<Identity>>(job);
}

const Registered<SumOptions> kSum("sum", sum);
const Registered<SumOptions> kSumBackward("sum_backward", run<SumBackward<Identity>>);

}  // namespace
}  // namespace ml
