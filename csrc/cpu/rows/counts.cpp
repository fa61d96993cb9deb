// The draw of Multinomial counts, in double.
#include "cpu/rows/counts.h"

#include "math/random/binomial.h"

namespace torchreparam::cpu {
namespace {

// Each class in turn takes a binomial share of the trials that are left. Items run through the
// draws of a row before the next row, so that its weights are found once.
template <class Form>
uint32_t draw_counts(const RowCounts& job, int64_t begin, int64_t end) {
  const int64_t classes = job.rows.classes();
  const math::Key key = load_key(job.key, 0);
  WholeRow<double, Form> wide(classes);
  std::vector<double> rests(classes);  // the weight of all later classes
  for (int64_t item = begin; item < end; ++item) {
    pace_at(item, classes);
    const int64_t row = item / job.draws, draw = item % job.draws;
    if (item == begin || draw == 0) {
      if (!wide.read({job.rows, row})) return kNegativeWeight;
      if (!(wide.total > 0)) return kNoMass;
      for (int64_t k = classes - 1; k > 0; --k) rests[k - 1] = rests[k] + wide.weights[k];
    }
    const int64_t position = draw * job.rows.count + row, first = position * classes;
    double left = job.totals[position];
    int64_t k = 0;
    while (k < classes && left > 0) {
      constexpr int kBatch = 32;
      pace_at(k / kBatch, kBatch);
      const int count = std::min<int64_t>(kBatch, classes - k);
      double uniforms[2][kBatch];
      math::WideWords counter{};
      for (int lane = 0; lane < kLanes<Doubles>; ++lane) counter[lane] = first + k + lane;
      for (int i = 0; i < count; i += kLanes<Doubles>, counter += kLanes<Doubles>) {
        const auto made = math::uniforms_at<Doubles>(key, counter);
        store(uniforms[0] + i, made.draw[0]);
        store(uniforms[1] + i, made.draw[1]);
      }
      for (int i = 0; i < count && left > 0; ++i, ++k) {
        left -= job.counts[first + k] = math::binomial(
            left, wide.weights[k], rests[k], key, first + k, {{uniforms[0][i], uniforms[1][i]}});
      }
    }
    std::fill(job.counts + first + k, job.counts + first + classes, 0);
  }
  return 0;
}

}  // namespace

uint32_t run(const RowCounts& job) {
  if (!std::all_of(job.totals, job.totals + job.rows.count * job.draws, RowCounts::is_exact))
    return kBadTotal;
  return share_items(job.rows, job.rows.count * job.draws, 32 * job.rows.classes(),
                     [&](auto, auto form, int64_t begin, int64_t end) {
                       return draw_counts<decltype(form)>(job, begin, end);
                     });
}

}  // namespace torchreparam::cpu
