// What a loop over rows of classes is asked to do, on any device: pointers, sizes and strides.
//
// A `void*` with no dtype beside it is dense and in the working dtype: double for float64 rows, and
// float for the rest. A null pointer is a result that is not wanted, or a gradient of zero.
#pragma once

#include "loops/map.h"
#include "math/rows/categorical_kl.h"
#include "math/rows/kept.h"

namespace torchreparam {

// A number for each row, or one for all.
struct PerRow {
  double value;
  const double* each = nullptr;
  int64_t step = 0;  // 1, or 0 if `each` holds a single number

  TR_INLINE double operator[](int64_t row) const { return each ? each[row * step] : value; }
};

// What makes logits into a distribution other than their softmax. A loop reads a class that is not
// kept as masked, whatever it holds, and gives it a gradient of 0. Draws without replacement and
// counts take no options.
struct RowOptions {
  PerRow scale{1};
  const uint32_t* kept = nullptr;
  int64_t kept_step = 0;  // in words: a row's, or 0 if all the rows keep the same classes

  TR_INLINE const uint32_t* kept_of(int64_t row) const { return kept + row * kept_step; }
  TR_INLINE bool are_given() const { return kept || scale.each || scale.value != 1; }
  bool differ_by_row() const { return kept_step != 0 || scale.step != 0; }
};

// One parameter tensor. Dimensions run from the innermost, which is the classes'. None is empty.
struct Rows {
  void* data;
  DType dtype;
  bool is_logits;
  int dims;
  int64_t sizes[kMaxDims];
  int64_t strides[kMaxDims];  // in elements
  int64_t count;
  double floor;  // the least probability whose log is taken, if the rows are weights
  RowOptions options;

  TR_INLINE int64_t classes() const { return sizes[0]; }

  int64_t offset(int64_t row) const {
    int64_t sum = 0;
    for (int dim = 1; dim < dims; row /= sizes[dim++]) sum += row % sizes[dim] * strides[dim];
    return sum;
  }
};

// Some classes of each row. Their log-probs and uniforms lie at the same positions.
struct Picks {
  int64_t* index;
  int64_t draws, draw_step, row_step;
  bool distinct;  // without replacement: each is conditional on those before it

  TR_INLINE int64_t position(int64_t row, int64_t draw) const {
    return row * row_step + draw * draw_step;
  }
};

// What a loop found wrong. It still ends, and touches no memory that it should not.
enum Fault : uint32_t {
  kNoMass = 1,
  kNegativeWeight = 2,
  kNoSuchClass = 4,
  kTooFewClasses = 8,
  kBadTotal = 16
};

// The picks are drawn if there is a key or there are uniforms, and else they are read.
struct RowScan {
  Rows rows;
  Picks picks;
  const int64_t* key;
  const double* uniforms;
  void* log_prob;
  void* entropy;
  math::Mass<double>* masses;  // for backward, where the loops ask to keep them

  TR_INLINE bool draws() const { return key || uniforms; }
};

struct RowGradient {
  Rows rows;
  Picks picks;
  const math::Mass<double>* masses;
  const void* of_log_prob;
  const void* of_entropy;
  void* gradient;  // dense, and in the rows' dtype
};

// (1 - unimix) softmax(scale (logits + noise)) + unimix / classes, or the log of the softmax. With
// a key the noise is Gumbel, and without one it is 0. Of the options, the rows have only the scale.
struct RowSoftmax {
  Rows rows;
  const int64_t* key;
  bool is_log;
  double unimix;
  DType dtype;  // of the two dense results
  void* result;
  void* one_hot;  // of the first class with the largest logit plus noise
};

// `results` has the scale.
struct SoftmaxGradient {
  Rows results, upstream;
  bool is_log;
  double unimix;
  DType dtype;  // of the logits, and so of their dense gradient
  void* gradient;
  double* of_scale;  // for each row
};

// Narrows what each row of logits keeps. `kept` is dense. A row with NaN or +inf stays as it is, so
// that the fault shows when the row is used.
struct RowFilter {
  Rows rows;
  PerRow top_k, top_p, min_p;
  uint32_t* kept;
};

// The kept set that bools stand for. `mask.dtype` means nothing.
struct MaskPacking {
  Rows mask;
  uint32_t* kept;
};

// The same for `length` class indices a row, which are dense. One that is out of range is padding.
struct ListPacking {
  const int64_t* index;
  int64_t rows, length, classes;
  uint32_t* kept;
};

// Multinomial counts, of shape (draws, rows, classes), from totals of shape (draws, rows).
struct RowCounts {
  Rows rows;
  int64_t draws;
  const int64_t* totals;
  const int64_t* key;
  double* counts;

  // A double holds every count up to such a total.
  static constexpr bool is_exact(int64_t total) { return total >= 0 && total <= int64_t{1} << 53; }
};

// Rows, and counts of shape (draws, rows, classes) to score under them.
struct CountScore {
  Rows rows, counts;

  int64_t draws() const { return counts.count / rows.count; }
};

// The KL from each row of p to that of q. Both have the same sizes, with strides of 0 where they
// are broadcast. The working dtype is double if either is float64.
struct RowPairs {
  Rows p, q;
  math::Divergence<double>* kept;  // for backward, where the loops ask to keep them

  bool in_double() const { return p.dtype == DType::kFloat64 || q.dtype == DType::kFloat64; }
};

// One side's gradient, laid over the pairs. It is dense and in that side's dtype, unless a row is
// in several pairs: then it is `summed`, in float64, and starts at zero.
struct SideGradient {
  Rows rows;
  bool summed;
};

struct PairGradient {
  RowPairs pairs;
  const void* upstream;
  SideGradient of_p, of_q;
};

// Dense rows in a working dtype. Forward has a `result`. Backward has `upstream`, and whichever of
// the two gradients are wanted.
struct MixtureRows {
  bool in_double;
  int64_t rows;
  int components;
  const void *log_probs, *logits;
  void* result;
  const void* upstream;
  void *of_log_probs, *of_logits;
};

// Calls body(T{}, Form{}) with the working type and the form of the rows.
template <class Body>
void with_types(const Rows& rows, Body body) {
  if (rows.dtype == DType::kFloat64) {
    rows.is_logits ? body(double{}, math::Logits{}) : body(double{}, math::Weights{});
  } else {
    rows.is_logits ? body(float{}, math::Logits{}) : body(float{}, math::Weights{});
  }
}

// Calls body(T{}, P{}, Q{}) with the working type and the form of each side.
template <class Body>
void with_types(const RowPairs& pairs, Body body) {
  const auto with_form = [](const Rows& rows, auto next) {
    rows.is_logits ? next(math::Logits{}) : next(math::Weights{});
  };
  with_form(pairs.p, [&](auto p) {
    with_form(pairs.q,
              [&](auto q) { pairs.in_double() ? body(double{}, p, q) : body(float{}, p, q); });
  });
}

}  // namespace torchreparam
