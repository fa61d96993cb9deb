// Multinomial counts: each class in turn takes a binomial share of the trials that are left.
#include "cpu/row.h"
#include "math/binomial.h"

namespace torchreparam::cpu {
namespace {

// The weights of a row in double, and for each class the sum of those after it.
template <class Form>
uint32_t find_weights(const Row<double, Form>& row, double* weights, double* rests) {
  row.copy(weights);
  double largest = Form::template kLeastReference<double>;
  for (int64_t k = 0; k < row.classes(); ++k) {
    if (!Form::kIsLogits && weights[k] < 0) return kNegativeWeight;
    largest = std::max(largest, weights[k]);
  }
  for (int64_t k = 0; k < row.classes(); k += kLanes<Doubles>) {
    store(weights + k, Form::weight(load<Doubles>(weights + k), math::splat<Doubles>(largest)));
  }
  double rest = 0;
  for (int64_t k = row.classes() - 1; k >= 0; rest += weights[k--]) rests[k] = rest;
  return rest > 0 ? 0 : kNoMass;
}

// Items run through the draws of a row before the next row, so that its weights are found once.
template <class Form>
uint32_t draw_counts(const RowCounts& job, int64_t begin, int64_t end) {
  const int64_t classes = job.rows.classes();
  const math::Key key = load_key(job.key, 0);
  std::vector<double> weights(round_up(classes, kPad)), rests(classes);
  for (int64_t item = begin; item < end; ++item) {
    const int64_t row = item / job.draws, draw = item % job.draws;
    if (item == begin || draw == 0) {
      const uint32_t fault = find_weights<Form>({job.rows, row}, weights.data(), rests.data());
      if (fault) return fault;
    }
    const int64_t position = draw * job.rows.count + row, first = position * classes;
    double left = job.totals[position];
    for (int64_t k = 0; k < classes; ++k) {
      const double count =
          left > 0 ? math::binomial(left, weights[k], rests[k], key, first + k) : 0;
      job.counts[first + k] = count;
      left -= count;
    }
  }
  return 0;
}

}  // namespace

uint32_t run(const RowCounts& job) {
  Faults faults{0};
  const int64_t grain = divide_up(kRowGrain / 32, job.rows.classes());
  share(job.rows.count * job.draws, grain, [&](int64_t begin, int64_t end) {
    faults |= job.rows.is_logits ? draw_counts<math::Logits>(job, begin, end)
                                 : draw_counts<math::Weights>(job, begin, end);
  });
  return faults;
}

}  // namespace torchreparam::cpu
