// Cuts maps into tiles, and packs them into as few launches as will hold them. The cut depends on
// the map alone, so every sum is taken in the same order on any card.
#include "cuda/map/plan.cuh"

#include <deque>
#include <numeric>
#include <stdexcept>
#include <vector>

#include "cuda/map/kernels.cuh"
#include "cuda/team.cuh"
#include "math/formulas.h"

namespace torchreparam::cuda {
namespace {

uint32_t summed_dims(const Map& map, const Operand& output) {
  uint32_t dims = 0;
  for (int dim = 0; output.data && dim < map.dims; ++dim) {
    dims |= (output.strides[dim] == 0 && map.sizes[dim] > 1) << dim;
  }
  return dims;
}

// The first input of the map that has this one's strides. Those that are made from one argument do.
int first_alike(const Map& map, int input) {
  const int64_t* const strides = map.operands[input].strides;
  const auto is_alike = [&](const Operand& other) {
    return other.data && std::equal(strides, strides + map.dims, other.strides);
  };
  return std::find_if(map.operands, map.operands + input, is_alike) - map.operands;
}

int count_strides(const Map& map) {
  int count = 0;
  for (int i = 0; i < map.operand_count(); ++i) {
    if (map.operands[i].data && (i >= map.input_count || first_alike(map, i) == i))
      count += map.dims;
  }
  if (count > Plan::kStrides) throw std::length_error("too many dimensions of different strides");
  return count;
}

// A map whose sums are all over the same dimensions.
struct Tiling {
  Tiling(const Map& map, uint32_t summed) : map(map), summed(summed) {
    const int tile = kThreads * pack();
    while (cut + 1 < map.dims && inner * map.sizes[cut] <= tile) inner *= map.sizes[cut++];
    extent = std::min(map.sizes[cut], tile / inner);
    // Whole packs keep the next tile aligned.
    const int64_t unit = pack() / std::gcd(inner, int64_t{pack()});
    if (extent < map.sizes[cut] && extent > unit) extent -= extent % unit;
    pieces = divide_up(map.sizes[cut], extent);
    for (int dim = 0; dim < map.dims; ++dim) {
      const bool is_summed = summed >> dim & 1;
      if (dim <= cut && is_summed) terms *= dim == cut ? extent : map.sizes[dim];
      if (dim >= cut) (is_summed ? steps : groups) *= dim == cut ? pieces : map.sizes[dim];
      if (!is_summed) sums *= map.sizes[dim];
    }
    splits = splits_for(groups, steps);
  }

  int pack() const { return map.in_double ? kPackOf<double> : kPackOf<float>; }

  Access access(const Operand& operand) const {
    if (operand.is_noise) return Access::kNoise;
    if (!operand.data) return Access::kNone;
    int dim = 0;
    for (int64_t flat = 1; dim < map.dims && operand.strides[dim] == flat;)
      flat *= map.sizes[dim++];
    if (dim == map.dims) return Access::kFlat;
    const bool in_runs = dim > cut || (dim > 0 && map.sizes[0] % pack() == 0);
    return in_runs ? Access::kRuns : Access::kScattered;
  }

  bool repeats(const Operand& input) const {
    return !input.is_noise && std::all_of(input.strides + cut, input.strides + map.dims,
                                          [](int64_t stride) { return stride == 0; });
  }

  const Map& map;
  uint32_t summed;
  int cut = 0;
  int64_t inner = 1, extent, pieces, terms = 1, steps = 1, groups = 1, sums = 1, splits;
};

class Planner {
 public:
  // Outputs that are summed in different ways take a job each, and the first also does the rest.
  void add(Map map) {
    if (map.dims == 0) {
      map.sizes[map.dims++] = 1;
      for (Operand& operand : map.operands) operand.strides[0] = 1;
    }
    Operand* const outputs = map.operands + map.input_count;
    const auto any_left = [&] {
      return std::any_of(outputs, outputs + map.output_count, [](auto& each) { return each.data; });
    };
    while (any_left()) {
      Map part = map;
      uint32_t summed = 0;
      for (int i = 0, sums = 0; i < map.output_count; ++i) {
        const uint32_t own = summed_dims(map, outputs[i]);
        if (summed == 0) summed = own;
        const bool is_taken = own == 0 || (own == summed && ++sums <= kMostSumArrays);
        (is_taken ? map : part).operands[map.input_count + i].data = nullptr;
      }
      add_job(part, summed);
    }
  }

  void finish() {
    flush();
    if (!later_.empty()) run_tiled(later_.data(), later_.size());
  }

 private:
  void add_job(Map& map, uint32_t summed) {
    const Tiling tiling(map, summed);
    const int strides = count_strides(map);
    const bool fits = jobs_ < Plan::kJobs && ports_ + map.operand_count() <= Plan::kPorts &&
                      dims_ + map.dims <= Plan::kDims && strides_ + strides <= Plan::kStrides &&
                      (forms_ == 0 || map.form_count == 0 || has_forms_of(map));
    if (!fits || map.pass != pass_ || map.in_double != in_double_) flush();
    pass_ = map.pass;
    in_double_ = map.in_double;
    if (forms_ == 0) std::copy_n(map.forms, forms_ = map.form_count, plan_.forms);

    Job& job = plan_.jobs[jobs_++] = {map.key, map.stream, map.options};
    job.first_port = ports_;
    job.first_dim = dims_;
    job.dims = map.dims;
    job.cut = tiling.cut;
    job.summed_dims = summed;
    job.inner = tiling.inner;
    job.extent = tiling.extent;
    job.terms = tiling.terms;
    const int64_t sums_in_tile = tiling.inner * tiling.extent / tiling.terms;
    job.lanes = lanes_for(std::min(tiling.terms, kThreads / 2 / sums_in_tile + 1), kWarp);
    job.splits = tiling.splits;
    job.pieces = Divider::by(tiling.pieces);
    job.items = tiling.groups * tiling.splits;
    job.steps = tiling.steps;
    job.split_stride = tiling.sums;
    job.end_block = blocks_ += blocks_for(job.items);
    for (int dim = 0; dim < map.dims; ++dim) plan_.sizes[dims_++] = Divider::by(map.sizes[dim]);
    for (int i = 0; i < map.operand_count(); ++i) add_port(job, tiling, i);
    sum_arrays_ = std::max<int>(sum_arrays_, job.sum_arrays);
  }

  bool has_forms_of(const Map& map) const {
    return map.form_count <= forms_ &&
           std::equal(map.forms, map.forms + map.form_count, plan_.forms);
  }

  void add_port(Job& job, const Tiling& tiling, int index) {
    Operand operand = tiling.map.operands[index];
    const bool is_input = index < tiling.map.input_count;
    Port& port = plan_.ports[ports_++] = {};
    port.access = tiling.access(operand);
    port.derive = operand.derive;
    port.form = operand.form;
    port.repeats = is_input && tiling.repeats(operand);
    if (!is_input && summed_dims(tiling.map, operand) != 0) {
      port.access = Access::kSummed;
      port.sums = job.sum_arrays++;
      if (tiling.splits > 1) operand = partial_sums(tiling, operand);
    }
    port.dtype = operand.dtype;
    port.constant = operand.constant;
    if (!operand.data) return;
    port.data = operand.data;
    const int alike = is_input ? first_alike(tiling.map, index) : index;
    port.first_stride = alike < index ? plan_.ports[job.first_port + alike].first_stride : strides_;
    if (alike < index) return;
    for (int dim = 0; dim < job.dims; ++dim) plan_.strides[strides_++] = operand.strides[dim];
  }

  // Gives each split a dense copy of the output, and leaves a map that adds up the copies.
  Operand partial_sums(const Tiling& tiling, const Operand& output) {
    Operand partial{scratch_.emplace_back(tiling.splits * tiling.sums).data(), DType::kFloat64};
    Operand total{output.data, output.dtype};
    int64_t sizes[kMaxDims], stride = 1;
    int kept = 0;
    for (int dim = 0; dim < tiling.map.dims; ++dim) {
      if (tiling.summed >> dim & 1) continue;
      partial.strides[dim] = stride;
      total.strides[kept] = output.strides[dim];
      stride *= sizes[kept++] = tiling.map.sizes[dim];
    }
    sizes[kept] = tiling.splits;
    later_.push_back(sum_map(partial.data, partial.dtype, kept + 1, sizes, total));
    return partial;
  }

  void flush() {
    if (jobs_ == 0) return;
    const PassKernels& kernels = kernels_of(pass_);
    (in_double_ ? kernels.tiled_double : kernels.tiled_float)(plan_, blocks_, sum_arrays_);
    jobs_ = ports_ = dims_ = strides_ = forms_ = blocks_ = sum_arrays_ = 0;
  }

  Plan plan_{};
  int jobs_ = 0, ports_ = 0, dims_ = 0, strides_ = 0, forms_ = 0, blocks_ = 0, sum_arrays_ = 0;
  int pass_ = 0;
  bool in_double_ = false;
  std::deque<Scratch<double>> scratch_;
  std::vector<Map> later_;
};

}  // namespace

Map sum_map(void* from, DType dtype, int dims, const int64_t* sizes, const Operand& to) {
  Map map{math::kPassId<math::Copy>, {}, dtype == DType::kFloat64, dims};
  map.input_count = map.output_count = 1;
  map.operands[0] = {from, dtype};
  map.operands[1] = to;
  for (int64_t dim = 0, stride = 1; dim < dims; stride *= sizes[dim++]) {
    map.sizes[dim] = sizes[dim];
    map.operands[0].strides[dim] = stride;
  }
  map.coalesce();
  return map;
}

void run_tiled(const Map* maps, int64_t count) {
  Planner planner;
  std::for_each(maps, maps + count, [&](const Map& map) { planner.add(map); });
  planner.finish();
}

}  // namespace torchreparam::cuda
