// What the loops over rows share.
//
// A thread holds a chunk of 8 classes, and a team holds a part of a row. A short row is one part,
// with as small a team as will hold it. A long row is several, each with a whole block.
// That serves any rows. Those of the usual dtypes and layouts have quicker ways, in stretch.cuh
// and panel.cuh.
#pragma once

#include "cuda/map/map.cuh"
#include "cuda/team.cuh"

namespace torchreparam::cuda {

using Mass = math::Mass<double>;

inline constexpr int kChunk = 8;
inline constexpr int kPart = kThreads * kChunk;

// Up to this many draws from a row are looked at one by one.
inline constexpr int kFewDraws = 8;

template <class T>
using Chunk = Pack<T, kChunk>;

// The classes of a chunk. The last ones may lie past the end of the row.
struct Span {
  int64_t first;
  int step;

  TR_DEVICE int64_t operator[](int j) const { return first + j * step; }
};

// One row, in memory.
struct Row {
  void* data;
  DType dtype;
  int64_t classes, stride;

  template <class T>
  TR_DEVICE T at(int64_t index) const {
    return read<T>(data, dtype, index * stride);
  }

  template <class T>
  TR_DEVICE void* whole(Span span) const {
    void* const address = advance(data, span.first, dtype);
    const bool is_run = stride == 1 && span.step == 1 && span.first + kChunk <= classes;
    return is_run && moves_whole<T, kChunk>(address, dtype) ? address : nullptr;
  }

  template <class T>
  TR_DEVICE Chunk<T> load(Span span, T padding) const {
    Chunk<T> chunk;
    if (const void* address = whole<T>(span)) {
      start_load(chunk, address, dtype);
      unpack(chunk, dtype);
    } else if (dtype == kDType<T>) {  // apart, so that these loads need not wait for each other
#pragma unroll
      for (int j = 0; j < kChunk; ++j) {
        chunk.at[j] = span[j] < classes ? static_cast<T*>(data)[span[j] * stride] : padding;
      }
    } else {
#pragma unroll
      for (int j = 0; j < kChunk; ++j) chunk.at[j] = span[j] < classes ? at<T>(span[j]) : padding;
    }
    return chunk;
  }

  template <class T>
  TR_DEVICE void put(Span span, const Chunk<T>& chunk) const {
    if (void* const address = whole<T>(span)) return store(address, dtype, chunk);
#pragma unroll
    for (int j = 0; j < kChunk; ++j) {
      if (span[j] < classes) write(data, dtype, span[j] * stride, chunk.at[j]);
    }
  }
};

// A row's options: how its entries are read, and how their gradient is finished. Weights have none.
template <class T, class Form>
struct Rule {
  const uint32_t* kept = nullptr;
  T scale = 1;

  TR_DEVICE Rule(const RowOptions& options, int64_t row) {
    if (Form::kIsLogits) kept = options.kept_of(row), scale = options.scale[row];
  }

  // A bit for each of up to 32 neighbours, which are all in the row. There must be a kept set.
  TR_DEVICE uint32_t bits(uint64_t first, int count) const {
    const uint32_t* const word = kept + first / math::kWordClasses;
    const int skipped = first % math::kWordClasses;
    const uint64_t next = skipped + count > math::kWordClasses ? word[1] : 0;
    return (next << math::kWordClasses | word[0]) >> skipped;
  }

  // The same for a chunk.
  TR_DEVICE uint32_t bits(Span span, int64_t classes) const {
    if (span.step == 1) return span.first < classes ? bits(span.first, 1) : 0;  // within one word
    uint32_t found = 0;
#pragma unroll
    for (int j = 0; j < kChunk; ++j)
      found |= (span[j] < classes && math::is_kept(kept, span[j])) << j;
    return found;
  }

  template <int kCount>
  static TR_DEVICE void fill_unless(uint32_t bits, T filler, Pack<T, kCount>& values) {
#pragma unroll
    for (int j = 0; j < kCount; ++j) values.at[j] = bits >> j & 1 ? values.at[j] : filler;
  }

  template <class Wide = T>
  TR_DEVICE Wide entry(const Row& row, int64_t index) const {
    return math::is_kept(kept, index) ? row.at<Wide>(index) : Form::template kMasked<Wide>;
  }

  // Padded with masked classes.
  TR_DEVICE Chunk<T> entries(const Row& row, Span span) const {
    Chunk<T> chunk = row.load<T>(span, Form::template kMasked<T>);
    if (kept) fill_unless(bits(span, row.classes), Form::template kMasked<T>, chunk);
    return chunk;
  }

  // These two take the gradient of the scaled logits, and give that of the given ones.
  TR_DEVICE T finished(T gradient, int64_t index) const {
    return math::is_kept(kept, index) ? gradient * scale : 0;
  }

  TR_DEVICE void put_gradient(const Row& to, Span span, Chunk<T> gradient) const {
#pragma unroll
    for (T& each : gradient.at) each *= scale;
    if (kept) fill_unless(bits(span, to.classes), 0, gradient);
    to.put(span, gradient);
  }
};

// Rows, as a kernel finds them.
struct Table {
  Row first;
  RowOptions options;
  int64_t count;
  Divider parts;
  int lanes;  // of the team that holds a part
  int dims;
  Divider sizes[kMaxDims - 1];
  int64_t strides[kMaxDims - 1];

  static Table of(const Rows& rows) {
    Table table{{rows.data, rows.dtype, rows.classes(), rows.strides[0]},
                rows.options,
                rows.count,
                Divider::by(divide_up(rows.classes(), kPart)),
                lanes_for(divide_up(rows.classes(), kChunk))};
    Map batch{0, {}, false, rows.dims - 1};
    batch.input_count = 1;
    std::copy_n(rows.sizes + 1, batch.dims, batch.sizes);
    std::copy_n(rows.strides + 1, batch.dims, batch.operands[0].strides);
    batch.coalesce();
    table.dims = std::max(batch.dims, 1);
    if (rows.count > 0)
      std::transform(batch.sizes, batch.sizes + batch.dims, table.sizes, Divider::by);
    std::copy_n(batch.operands[0].strides, batch.dims, table.strides);
    return table;
  }

  TR_INLINE int64_t classes() const { return first.classes; }
  TR_INLINE bool is_short() const { return parts.size == 1; }
  int64_t all_parts() const { return count * parts.size; }

  TR_DEVICE int64_t offset(int64_t row) const { return offset_of(row, dims, sizes, strides); }

  TR_DEVICE Row operator[](int64_t row) const {
    Row found = first;
    found.data = advance(first.data, offset(row), first.dtype);
    return found;
  }

  template <class T, class Form>
  TR_DEVICE Rule<T, Form> rule(int64_t row) const {
    return {options, row};
  }

  template <class T, class Form>
  TR_DEVICE Chunk<T> entries(int64_t row, Span span) const {
    return rule<T, Form>(row).entries((*this)[row], span);
  }

  // The same row of a dense array.
  TR_DEVICE Row dense(void* data, DType dtype, int64_t row) const {
    return {advance(data, row * classes(), dtype), dtype, classes(), 1};
  }

  // A lane's chunk of a part, with the classes in the order of the lanes.
  static TR_DEVICE Span span(const Team& team, int64_t part) {
    return {part * kPart + team.lane * kChunk, 1};
  }

  // The same where the order does not matter. If dense rows are not aligned for whole packs,
  // neighbouring lanes take neighbouring classes, so that their stores still coalesce.
  TR_DEVICE Span any_span(const Team& team, int64_t part) const {
    if (classes() * size_of(first.dtype) % kVectorBytes == 0) return span(team, part);
    return {part * kPart + team.lane, team.lanes};
  }
};

// Dense rows of the same shape.
inline Rows dense_like(const Rows& rows, void* data, DType dtype) {
  const int64_t classes = rows.classes();
  return {data,         dtype,      rows.is_logits, 2, {classes, rows.count},
          {1, classes}, rows.count, rows.floor};
}

// The row of a pick, from its position.
TR_DEVICE int64_t row_at(const Picks& picks, int64_t rows, int64_t position) {
  return picks.row_step == 1 ? position % rows : position / picks.row_step;
}

// Where a kernel's faults go: to a flag if there is one, and else to `report`.
struct Watch {
  uint32_t wanted;
  int* flag;

  TR_DEVICE void operator()(Fault fault) const {
    if (!(fault & wanted)) return;
    if (flag) {
      *flag = 1;  // any number of threads may store it, for they agree
    } else {
      report(fault);
    }
  }
};

inline Watch watch_for(bool draws) { return {kNegativeWeight | (draws ? kNoMass : 0u)}; }

// A thread's share of a mass, for entries of this dtype. The weights of exactly 1 are counted
// apart, so that they can't swamp the small ones.
template <class T, class Form, DType kType = kDType<T>>
struct Tally {
  struct Sums {
    T ones, small, moment;

    TR_DEVICE Sums operator+(Sums b) const {
      return {ones + b.ones, small + b.small, moment + b.moment};
    }
  };

  T scale;
  T reference = Form::template kLeastReference<T>;
  Sums sums{};

  // The largest entry so far. A NaN is passed over here, and shows in the total.
  static TR_DEVICE T highest(T entry, T high) { return std::fmax(entry, high); }

  static constexpr bool kIsRough = Form::kIsLogits && size_of(kType) == 2;

  // The entry is at most the reference.
  TR_DEVICE T weight_of(T entry) const {
    if constexpr (kIsRough) return rough_exp2((entry - reference) * scale * 1.4426950408889634f);
    return Form::weight(entry, reference, scale);
  }

  // Returns the weight.
  TR_DEVICE T add(T entry, bool with_moment) {
    const T weight = weight_of(entry);
    if (Form::kIsLogits || with_moment)
      sums.moment =
          math::fma(weight, Form::bounded_log_weight(entry, reference, scale), sums.moment);
    if (weight == 1) {
      sums.ones += 1;
    } else {
      sums.small += weight;
    }
    return weight;
  }

  TR_DEVICE void raise_to(T high) {
    if (!(high > reference)) return;
    const auto raised =
        math::rebase<Form, T>({reference, sums.ones + sums.small, sums.moment}, high, scale);
    *this = {scale, high, {0, raised.total, raised.moment}};
  }

  TR_DEVICE Mass mass() const { return {reference, double(sums.ones) + sums.small, sums.moment}; }
};

// The mass of a part, relative to its largest entry. `entries` are left as weights.
template <class T, class Form>
TR_DEVICE Mass weigh(const Team& team, Chunk<T>& entries, T scale, bool with_moment, Watch watch) {
  Tally<T, Form> tally{scale};
  T low = 0;
#pragma unroll
  for (const T entry : entries.at) {
    tally.reference = tally.highest(entry, tally.reference);
    low = math::smaller(entry, low);
  }
  if (!Form::kIsLogits && low < 0) watch(kNegativeWeight);
  tally.reference = team.reduce(tally.reference, Larger{});
#pragma unroll
  for (T& entry : entries.at) entry = tally.add(entry, with_moment);
  tally.sums = team.reduce(tally.sums);
  return tally.mass();
}

// Each row's mass, without its moment. Equal rows get equal bits, wherever they lie, so that the KL
// between them is 0.
void find_masses(const Rows& rows, bool in_double, Watch watch, Mass* masses);

// Sets each row's flag to whether any of its draws has an upstream gradient other than 0.
void find_used(Picks picks, int64_t rows, const double* upstream, int* used);

// The dense gradient of rows that no draw has hit, from each row's math::RowTerms.
void write_gradient_of_terms(const Rows& rows, const void* terms, void* gradient);

void draw_distinct(const RowScan& scan);
void scan_distinct(const RowScan& scan);
void differentiate_distinct(const RowGradient& job);

}  // namespace torchreparam::cuda
