// What the loops over rows share: one row as a series of tiles, its mass, and the uniforms.
#pragma once

#include <atomic>
#include <functional>
#include <utility>
#include <vector>

#include "cpu/pace.h"
#include "cpu/rows.h"
#include "cpu/tile.h"
#include "math/lanes/twin.h"

namespace torchreparam::cpu {

using math::Doubles;
using math::is_above_floor;
using Mass = math::Mass<double>;
using Faults = std::atomic<uint32_t>;

// The elements that make it worth waking a thread.
inline constexpr int64_t kRowGrain = 16384;

// Rows of up to this many classes go a vector of rows at a time: see short_rows.cpp. Such a
// vector of rows has to fit a tile.
inline constexpr int kShortClasses = std::min(64, kTile / kPad);

uint32_t scan_short(const RowScan& scan);
uint32_t scan_distinct(const RowScan& scan);
uint32_t differentiate_short(const RowGradient& job);
uint32_t differentiate_distinct(const RowGradient& job);

// `parallel_for`, at no cost where there is too little to share.
template <class Body>
void share(int64_t count, int64_t grain, const Body& body) {
  count <= grain ? body(0, count) : parallel_for(count, grain, std::cref(body));
}

// Threads take whole rows of `work` elements each, unless a few huge ones are better split.
template <class Body>
void share_rows(int64_t rows, int64_t work, const Body& body) {
  const bool split = rows < 8 && work >= 4 * kRowGrain;
  share(rows, split ? rows : divide_up(kRowGrain, work), body);
}

// The uniforms at first, first + step, ...; `to` is padded to whole vectors.
inline void fill_uniforms(const RowScan& scan, int64_t first, int64_t step, int count, double* to) {
  if (scan.uniforms) {
    std::fill(to + count, to + round_up(count, kLanes<Doubles>), 0);
    for (int i = 0; i < count; ++i) to[i] = scan.uniforms[first + i * step];
    return;
  }
  const math::Key key = load_key(scan.key, 0);
  math::WideWords counter{};
  for (int lane = 0; lane < kLanes<Doubles>; ++lane) counter[lane] = first + lane * step;
  for (int i = 0; i < count; i += kLanes<Doubles>, counter += kLanes<Doubles> * step) {
    store(to + i, math::uniforms_at<Doubles>(key, counter).draw[0]);
  }
}

// Writes `count` elements from a padded buffer to a dense tensor, from its element `first` on.
template <class T>
void write_dense(const T* from, void* data, DType dtype, int64_t first, int64_t count) {
  const int64_t unit = 1;
  const Layout dense(1, &count, &unit);
  for (int64_t done = 0; done < count; done += kTile) {
    if (done > 0) pace();
    write_tile(from + done, advance(data, first, dtype), dtype, dense, done,
               std::min<int64_t>(kTile, count - done));
  }
}

// A std::vector of these keeps the alignment that one of bare vectors would lose.
template <class T>
struct Aligned {
  Vector<T> lanes;
};

// Joins the lanes by halves, which is a shorter chain than lane by lane. It takes no address, which
// would make GCC keep the caller's running sum in memory.
template <size_t kHalf, class V, class Join, size_t... kLane>
TR_INLINE math::Real<V> fold_lanes(V x, Join join, std::index_sequence<kLane...> lanes) {
  if constexpr (kHalf == 0) {
    return x[0];
  } else {
    return fold_lanes<kHalf / 2>(join(x, math::shuffle<(kLane ^ kHalf)...>(x, x)), join, lanes);
  }
}

template <class V, class Join>
TR_INLINE math::Real<V> fold_lanes(V x, Join join) {
  return fold_lanes<kLanes<V> / 2>(x, join, std::make_index_sequence<kLanes<V>>());
}

template <class V>
TR_INLINE math::Real<V> sum_of_lanes(V x) {
  return fold_lanes(x, std::plus<>());
}

// Doubles whose sum is that of the lanes.
TR_INLINE Doubles widened(Doubles x) { return x; }
TR_INLINE Doubles widened(math::Floats x) {
  float lanes[kPad];
  store(lanes, x + 0);  // a value of its own, for the same reason
  return load_wide(lanes) + load_wide(lanes + kPad / 2);
}

// No lane is NaN.
template <class V>
TR_INLINE auto largest_lane(V x) {
  return fold_lanes(x, [](auto a, auto b) { return a > b ? a : b; });
}

// The reader of a long row and the writer of its gradient: all that knows of its options.
template <class T, class Form>
class Row {
 public:
  using V = Vector<T>;
  static constexpr int kStep = kLanes<V>;

  Row(const Rows& rows, int64_t row)
      : Row(advance(rows.data, rows.offset(row), rows.dtype), rows.dtype, rows.classes(),
            rows.strides[0]) {
    kept_ = rows.options.kept_of(row);
    scale_ = rows.options.scale[row];
  }

  Row(void* data, DType dtype, int64_t classes, int64_t stride)
      : data_(data), dtype_(dtype), classes_(classes), stride_(stride) {}

  int64_t classes() const { return classes_; }
  int64_t tiles() const { return divide_up(classes_, kTile); }
  int size(int64_t tile) const { return std::min<int64_t>(kTile, classes_ - tile * kTile); }

  double scale() const { return scale_; }

  bool keeps_none_of(int64_t tile) const {
    if (!kept_) return false;
    const uint32_t* const words = kept_ + tile * kTileWords;
    return std::all_of(words, words + math::words_for(size(tile)), std::logical_not());
  }

  // Padded with masked classes. This paces a loop along a long row.
  const T* read(int64_t tile, T* buffer) const {
    const T* entries = read_all(tile, buffer);
    if (!kept_) return entries;
    for (int i = 0; i < round_up(size(tile), kPad); i += kStep) {
      store(buffer + i,
            math::select(keeps(tile, i), load<V>(entries + i), Form::template kMasked<T>));
    }
    return buffer;
  }

  // Asks for a tile ahead of time, if the row has it whole. GCC would drop a call to this.
  TR_INLINE void fetch(int64_t tile) const {
    if (stride_ != 1 || tile + 1 >= tiles()) return;
    const char* const first = advance(data_, tile * kTile, dtype_);
    for (int i = 0; i < kTile * size_of(dtype_); i += 64) __builtin_prefetch(first + i);
  }

  // Turns the gradient of a tile's scaled logits into that of the given ones.
  void finish_gradient(int64_t tile, T* gradient) const {
    if (!kept_ && scale_ == 1) return;
    const T scale = scale_;
    for (int i = 0; i < round_up(size(tile), kPad); i += kStep) {
      const V scaled = load<V>(gradient + i) * scale;
      store(gradient + i, kept_ ? math::select(keeps(tile, i), scaled, 0) : scaled);
    }
  }

  // `to` is padded.
  void copy(T* to) const {
    for (int64_t tile = 0; tile < tiles(); ++tile, to += kTile) {
      const T* entries = read(tile, to);
      if (entries != to) std::copy_n(entries, size(tile), to);
    }
  }

  T operator[](int64_t index) const {
    if (!math::is_kept(kept_, index)) return Form::template kMasked<T>;
    const char* entry = advance(data_, index * stride_, dtype_);
    if (dtype_ == DType::kFloat32) return load<float>(entry);
    if (dtype_ == DType::kFloat64) return load<double>(entry);
    const uint16_t bits = load<uint16_t>(entry);
    if (dtype_ == DType::kBFloat16) return math::bit_cast<float>(uint32_t{bits} << 16);
    return math::from_float16(math::Halves{bits})[0];
  }

  // The row's mass. `parts` gets each tile's, relative to the tile's own largest entry.
  Mass weigh(bool with_moment, std::vector<Mass>& parts, Faults& faults) const {
    parts.resize(tiles());
    share(tiles(), kRowGrain / kTile, [&](int64_t begin, int64_t end) {
      for (int64_t tile = begin; tile < end; ++tile) {
        parts[tile] = weigh_tile(tile, with_moment, faults);
      }
    });
    if (tiles() == 1) return parts[0];
    Mass whole{parts[0].reference, 0, 0};
    for (const Mass& part : parts) whole.reference = std::max(whole.reference, part.reference);
    for (const Mass& part : parts) {
      if (part.total == 0) continue;
      const Mass rebased = math::rebase<Form>(part, whole.reference, scale_);
      whole.total += rebased.total;
      whole.moment += rebased.moment;
    }
    return whole;
  }

  // Calls visit(offset, entry, weight) on each vector of a tile, in order. The weights are found
  // four vectors at a time, which hides their latency, and meanwhile a later tile is fetched.
  template <class Visit>
  TR_INLINE void for_each_weight(int64_t tile, const T* entries, V reference, V scale,
                                 Visit visit) const {
    using math::twin;
    const int count = round_up(size(tile), kPad), width = size_of(dtype_);
    // It may lie past the tensor, which a prefetch does not mind.
    const uintptr_t ahead = uintptr_t(data_) + (stride_ == 1 ? (tile + 2) * kTile * width : 0);
    const auto four = [](V x) { return twin(twin(x, x), twin(x, x)); };
    int i = 0;
    for (; i + 4 * kStep <= count; i += 4 * kStep) {
      TR_UNROLL
      for (int line = 0; line < 4 * kStep; line += 64 / sizeof(T)) {
        __builtin_prefetch(reinterpret_cast<const void*>(ahead + (i + line) * width));
      }
      const auto at = [&](int vector) { return load<V>(entries + i + vector * kStep); };
      const auto entry = twin(twin(at(0), at(1)), twin(at(2), at(3)));
      const auto weight = Form::weight(entry, four(reference), four(scale));
      visit(i, entry.a.a, weight.a.a);
      visit(i + kStep, entry.a.b, weight.a.b);
      visit(i + 2 * kStep, entry.b.a, weight.b.a);
      visit(i + 3 * kStep, entry.b.b, weight.b.b);
    }
    for (; i < count; i += kStep) {
      visit(i, load<V>(entries + i), Form::weight(load<V>(entries + i), reference, scale));
    }
  }

  // Writes one tile of the row's gradient, at `first` of the dense `job.gradient`.
  void write_gradient(const RowGradient& job, int64_t first, int64_t tile,
                      const math::RowTerms<V>& shared_terms, const T* hits) const {
    alignas(64) T buffer[kTile], result[kTile];
    const math::RowTerms<V> terms = shared_terms;  // a copy, which the stores can't alias
    const int count = size(tile);
    char* target = advance(job.gradient, first + tile * kTile, dtype_);
    if (terms.used[0] == 0 || keeps_none_of(tile)) {
      pace();
      return void(memset(target, 0, count * size_of(dtype_)));
    }
    const T* entries = read(tile, buffer);
    const bool direct = dtype_ == kDType<T> && count % kPad == 0;
    T* to = direct ? reinterpret_cast<T*>(target) : result;
    const int width = size_of(dtype_);
    const uintptr_t next = uintptr_t(target) + kTile * width;
    const auto write = [&](auto gradient) __attribute__((always_inline)) {
      for_each_weight(tile, entries, terms.reference, terms.scale,
                      [&](int i, V entry, V weight) __attribute__((always_inline)) {
                        __builtin_prefetch(reinterpret_cast<void*>(next + i * width), 1);
                        store(to + i, gradient(i, entry, weight));
                      });
    };
    if (Form::kIsLogits && !hits && terms.of_entropy[0] == 0) {  // most of a cross-entropy
      write([&](int, V, V weight) __attribute__((always_inline)) {
        return math::fma(weight * terms.inverse_total, -terms.of_log_probs, 0);
      });
    } else {
      write([&](int i, V entry, V weight) __attribute__((always_inline)) {
        return Form::gradient(entry, weight, hits ? load<V>(hits + i) : V{}, terms);
      });
    }
    finish_gradient(tile, to);
    if (!direct) write_dense(result, target, dtype_, 0, count);
  }

 private:
  static constexpr int kTileWords = kTile / math::kWordClasses;

  // Of the vector at this offset in a tile.
  TR_INLINE auto keeps(int64_t tile, unsigned offset) const {
    const uint32_t word = kept_[tile * kTileWords + offset / math::kWordClasses];
    return math::lane_mask<V>(word >> offset % math::kWordClasses);
  }

  const T* read_all(int64_t tile, T* buffer) const {
    const int count = size(tile);
    if (count == kTile) pace();
    if (dtype_ == kDType<T> && stride_ == 1 && count % kPad == 0) {
      return static_cast<const T*>(data_) + tile * kTile;
    }
    if (count < kPad) {  // too few to pay for `read_tile`'s bookkeeping
      for (int i = 0; i < kPad; i += kStep)
        store(buffer + i, math::splat<V>(Form::template kMasked<T>));
      for (int i = 0; i < count; ++i) buffer[i] = (*this)[tile * kTile + i];
      return buffer;
    }
    const Layout layout(1, &classes_, &stride_);
    const T* entries = read_tile(data_, dtype_, layout, tile * kTile, count, buffer);
    std::fill(buffer + count, buffer + round_up(count, kPad), Form::template kMasked<T>);
    return entries;
  }

  Mass weigh_tile(int64_t tile, bool with_moment, Faults& faults) const {
    if (keeps_none_of(tile)) {
      pace();
      return {Form::template kLeastReference<T>, 0, 0};
    }
    alignas(64) T buffer[kTile];
    const T* entries = read(tile, buffer);
    const int count = round_up(size(tile), kPad);
    V high = math::splat<V>(Form::template kLeastReference<T>), other_high = high, low{};
    // From both ends, for two chains. A NaN is passed over here, and shows in the total.
    for (int i = 0, j = count - kStep; i <= j; i += kStep, j -= kStep) {
      const V front = load<V>(entries + i), back = load<V>(entries + j);
      high = math::larger(front, high);
      other_high = math::larger(back, other_high);
      if (!Form::kIsLogits) low = math::smaller(front, math::smaller(back, low));
    }
    if (math::any(low < 0)) faults |= kNegativeWeight;
    const T largest = largest_lane(math::larger(high, other_high));

    // The weights of exactly 1 are counted apart, so that they can't swamp the small ones.
    const V reference = math::splat<V>(largest), scale = math::splat<V>(scale_);
    V small{}, ones{}, moment{};
    for_each_weight(tile, entries, reference, scale,
                    [&](int, V entry, V weight) __attribute__((always_inline)) {
                      const auto is_one = weight == 1;
                      ones = is_one ? ones + weight : ones;
                      small = is_one ? small : small + weight;
                      if (with_moment)
                        moment = math::fma(
                            weight, Form::bounded_log_weight(entry, reference, scale), moment);
                    });
    return {largest, sum_of_lanes(widened(small) + widened(ones)),
            with_moment ? sum_of_lanes(widened(moment)) : 0};
  }

  void* data_;
  DType dtype_;
  int64_t classes_, stride_;
  const uint32_t* kept_ = nullptr;
  double scale_ = 1;
};

}  // namespace torchreparam::cpu
