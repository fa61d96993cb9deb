// Lays a map out for the matrix kernel, if it can. Where there are sums, the layout depends on the
// map alone, so they are taken in the same order on any card.
#include "cuda/map/matrix_plan.cuh"

#include <deque>
#include <numeric>
#include <vector>

#include "cuda/map/kernels.cuh"
#include "cuda/team.cuh"

namespace torchreparam::cuda {
namespace {

// Every index, and one step more, must fit in 32 bits.
constexpr int64_t kMostElements = (int64_t{1} << 31) - (1 << 12);

bool is_array(const Map& map, const Operand& operand) {
  return operand.data && operand.strides[0] == 1 && (map.dims == 1 || operand.strides[1] != 0);
}

class MatrixPlanner {
 public:
  explicit MatrixPlanner(const Map& map) : map_(map), kernels_(kernels_of(map.pass)) {
    const Operand* const end = map.operands + map.operand_count();
    const Operand* const first = std::find_if(map.operands, end, [&](const Operand& each) {
      return is_array(map, each) && each.dtype != DType::kFloat64;
    });
    dtype_ = first == end ? DType::kFloat32 : first->dtype;
    pack_ = matrix_pack(dtype_, map.input_count, map.output_count);
  }

  bool run() {
    if (!kernels_.matrix || !cut_tiles()) return false;
    if (map_.key) take(pack_ == 4 ? sizeof(TileNoise<float, 4>) : sizeof(TileNoise<float, 8>));
    for (int i = 0; i < map_.operand_count(); ++i) {
      if (!describe(i)) return false;
    }
    if (shared_bytes_ > kMostSharedBytes) return false;

    const int64_t steps = divide_up(matrix_.rows, matrix_.height), pieces = matrix_.pieces;
    matrix_.splits = std::max<int64_t>(
        1, matrix_.sums_steps ? splits_for(pieces, steps) : blocks_for(pieces * steps) / pieces);
    matrix_.leap = matrix_.splits * matrix_.height;
    matrix_.flat_leap = matrix_.leap * matrix_.columns;
    for (int i = 0; steps > matrix_.splits && i < map_.input_count; ++i) hold(matrix_.sides[i]);
    for (int i = map_.input_count; i < map_.operand_count(); ++i) share(matrix_.sides[i]);
    kernels_.matrix(matrix_, dtype_, pieces * matrix_.splits, shared_bytes_);
    if (!later_.empty()) run_tiled(later_.data(), later_.size());
    return true;
  }

 private:
  bool cut_tiles() {
    const int64_t elements = map_.elements(), tile = kThreads * pack_;
    if (elements % pack_ != 0 || elements > kMostElements) return false;
    const int64_t columns = map_.dims == 1 ? std::min(elements, tile) : map_.sizes[0];
    // Whole packs keep the next tile aligned.
    const int64_t unit = pack_ / std::gcd(columns, int64_t{pack_});
    // The pieces of a long row are about equal, for the last one makes as much noise as any.
    const int64_t even =
        round_up(divide_up(columns, divide_up(columns, tile)), math::kBlockElements<float>);
    const int64_t width = std::min(columns, even);
    const int64_t rows = divide_up(elements, columns);
    matrix_.rows = rows;
    matrix_.columns = columns;
    matrix_.elements = elements;
    matrix_.height = std::min(std::max<int64_t>(tile / columns, 1), rows) / unit * unit;
    matrix_.width = width;
    matrix_.area = matrix_.height * width;
    matrix_.inverse_width = divide_up(1 << Matrix::kShift, width);
    matrix_.pieces = divide_up(columns, width);
    matrix_.first_sum = map_.operand_count();
    matrix_.draws = map_.key != nullptr;
    matrix_.straddles = unit > 1;
    matrix_.options = map_.options;
    matrix_.key = map_.key;
    matrix_.stream = map_.stream;
    return matrix_.height > 0;
  }

  bool describe(int index) {
    const Operand& operand = map_.operands[index];
    const int64_t* const strides = operand.strides;
    int64_t last = 0;
    for (int dim = 0; dim < map_.dims; ++dim) last += (map_.sizes[dim] - 1) * strides[dim];
    if (last > kMostElements) return false;
    Side& side = matrix_.sides[index];
    side.data = operand.data;
    side.row_stride = map_.dims == 1 ? strides[0] * matrix_.columns : strides[1];
    side.column_stride = strides[0];
    side.slot = -1;
    side.dtype = operand.dtype;
    side.derive = int(operand.derive);
    side.has_more = math::is_simple(operand.derive) || math::is_by_form(operand.derive);
    side.constant = operand.constant;
    side.form = FormIn<float>::of(map_.forms[operand.form]);
    const bool is_input = index < map_.input_count;
    const Way way = is_input ? way_in(side, index) : way_out(side, operand);
    side.ways[0] = side.ways[1] = way;
    if (is_sum(way)) {
      matrix_.first_sum = std::min(matrix_.first_sum, index);
      matrix_.end_sum = index + 1;
    }
    return way != Way::kGathered || (is_input && side.dtype != DType::kFloat64);
  }

  Way way_of_packs(const Side& side) const {
    const int bytes = std::min(pack_ * size_of(side.dtype), kVectorBytes);
    const bool rows_fit =
        matrix_.straddles ? side.row_stride == matrix_.columns : side.row_stride % pack_ == 0;
    const bool aligned = reinterpret_cast<uintptr_t>(side.data) % bytes == 0;
    if (side.column_stride != 1 || !rows_fit || !aligned || side.dtype == DType::kFloat64)
      return Way::kGathered;
    return side.dtype == dtype_ ? Way::kPacks : Way::kOtherPacks;
  }

  Way way_out(Side& side, const Operand& output) {
    if (!side.data) return Way::kNone;
    return is_array(map_, output) ? way_of_packs(side) : way_to_sum(side);
  }

  Way way_in(const Side& side, int index) const {
    if (map_.operands[index].is_noise) return Way::kShared;
    if (!side.data)
      return math::to_bits(side.constant) || side.has_more ? Way::kConstant : Way::kNone;
    const bool per_row = side.column_stride == 0 && (!matrix_.straddles || side.row_stride == 0);
    if (per_row && index < kernels_.gradients && side.dtype != DType::kFloat64) return Way::kPerRow;
    return way_of_packs(side);
  }

  // Also gives the sum its slot.
  Way way_to_sum(Side& side) {
    const int tile = kThreads * pack_;
    const auto takes = [&](Way way, int bytes, int terms) {
      (is_by_row(way) ? matrix_.sums_rows : matrix_.sums_steps) = true;
      side.slot = take(bytes);
      side.log_lanes = __builtin_ctz(lanes_for(divide_up(terms, 20), kWarp));
      return way;
    };
    if (side.row_stride != 0 && side.column_stride != 0) return Way::kGathered;
    if (side.row_stride != 0) {
      return matrix_.straddles
                 ? takes(Way::kByStraddledRow, tile * sizeof(float), matrix_.width)
                 : takes(Way::kByRow, kThreads * sizeof(double), matrix_.width / pack_);
    }
    if (side.column_stride == 0) return takes(Way::kTotal, kThreads * sizeof(double), tile);
    return kernels_.gradients > 0 && size_of(side.dtype) == 2
               ? takes(Way::kByColumnInFloat, tile * sizeof(float), matrix_.height)
               : takes(Way::kByColumn, tile * sizeof(double), matrix_.height);
  }

  int take(size_t bytes) { return (shared_bytes_ += bytes) - bytes; }

  // An input that is the same in every row is read and derived once, if there is room to keep it.
  void hold(Side& side) {
    const size_t bytes = kThreads * pack_ * sizeof(float);
    const bool repeats = side.ways[0] != Way::kShared && side.row_stride == 0;
    if (!repeats || !(side.data || side.has_more) || shared_bytes_ + bytes > kMostSharedBytes)
      return;
    side.slot = take(bytes);
    side.ways[1] = Way::kShared;
    side.has_more = true;
  }

  // Where several blocks add to a sum, gives each its own copy, and leaves a map to add those up.
  void share(Side& side) {
    const Way way = side.ways[0];
    if (!is_sum(way)) return;
    const bool by_row = is_by_row(way), is_total = way == Way::kTotal;
    const int64_t sums = by_row ? matrix_.rows : is_total ? 1 : matrix_.columns;
    const int64_t shares =
        (by_row || is_total ? matrix_.pieces : 1) * (by_row ? 1 : matrix_.splits);
    if (shares == 1) return;
    Operand total{side.data, side.dtype};
    total.strides[0] = side.row_stride + side.column_stride;
    side.data = scratch_.emplace_back(sums * shares).data();
    side.dtype = DType::kFloat64;
    (by_row ? side.row_stride : side.column_stride) = 1;
    side.share_stride = sums;
    const int64_t sizes[] = {sums, shares};
    later_.push_back(sum_map(side.data, side.dtype, 2, sizes, total));
  }

  const Map& map_;
  const PassKernels& kernels_;
  DType dtype_;
  int pack_;
  Matrix matrix_{};
  size_t shared_bytes_ = 0;
  std::deque<Scratch<double>> scratch_;
  std::vector<Map> later_;
};

}  // namespace

bool run_if_matrix(const Map& map) {
  return !map.in_double && (map.dims == 1 || map.dims == 2) && MatrixPlanner(map).run();
}

}  // namespace torchreparam::cuda
