// The softmax of rows, with or without Gumbel noise, and its gradient.
//
// A band is as many whole rows as fit L1, or else one row. It is read, and its noise is made, as
// one run, so that short rows cost no more there than long ones. Then the lanes go along each row.
#include "math/rows/softmax.h"

#include <array>
#include <climits>

#include "cpu/map/passes.h"
#include "cpu/rows/row.h"

namespace torchreparam::cpu {
namespace {

using math::splat;

constexpr int64_t kBand = 2 * kTile;

// Calls body(first row, rows, buffers) on each band. A buffer has room for a tile past a band.
template <class T, int kBuffers, class Body>
void for_each_band(const Rows& rows, const Body& body) {
  const int64_t classes = rows.classes(), per_band = std::max<int64_t>(kBand / classes, 1);
  const int64_t vectors = (divide_up(per_band * classes, kTile) + 1) * kTile / kLanes<Vector<T>>;
  const int64_t grain = divide_up(kRowGrain, per_band * classes);
  share(divide_up(rows.count, per_band), grain, [&](int64_t begin, int64_t end) {
    std::vector<Aligned<T>> memory(kBuffers * vectors);
    T* buffers[kBuffers];
    for (int i = 0; i < kBuffers; ++i) buffers[i] = reinterpret_cast<T*>(&memory[i * vectors]);
    for (int64_t first = begin * per_band; first < end * per_band; first += per_band) {
      pace(divide_up(classes, kBand));
      body(first, std::min(per_band, rows.count - first), buffers);
    }
  });
}

// Whether a band can stay in the tensor. The last vector of a row must not reach past it.
template <class T>
bool is_direct(DType dtype, int64_t classes) {
  return dtype == kDType<T> && classes % kLanes<Vector<T>> == 0;
}

template <class T>
class BandReader {
 public:
  explicit BandReader(const Rows& rows)
      : rows_(rows), layout_(rows.dims, rows.sizes, rows.strides) {}

  const T* read(int64_t first_row, int64_t rows, T* buffer) const {
    const int64_t first = first_row * rows_.classes(), count = rows * rows_.classes();
    if (is_direct<T>(rows_.dtype, rows_.classes()) && count <= INT_MAX) {
      const int64_t offset = layout_.contiguous_offset(first, count);
      if (offset >= 0) return static_cast<const T*>(rows_.data) + offset;
    }
    for (int64_t done = 0; done < count; done += kTile) {
      const int size = std::min<int64_t>(kTile, count - done);
      const T* tile =
          read_tile(rows_.data, rows_.dtype, layout_, first + done, size, buffer + done);
      if (tile != buffer + done) std::copy_n(tile, size, buffer + done);
    }
    return buffer;
  }

 private:
  const Rows& rows_;
  Layout layout_;
};

// A band of a dense result. Its rows are written in order, each over what the last one spilled.
template <class T>
struct BandWriter {
  void* data;
  DType dtype;
  int64_t classes, first_row;
  T* buffer;

  T* row(int64_t within) const {
    T* const band =
        is_direct<T>(dtype, classes) ? static_cast<T*>(data) + first_row * classes : buffer;
    return band + within * classes;
  }

  void finish(int64_t rows) const {
    if (is_direct<T>(dtype, classes)) return;
    write_dense(buffer, data, dtype, first_row * classes, rows * classes);
  }
};

// Calls body(offset, read) on each vector of a row from `begin` to `end`. read(row, filler) loads
// that vector of any row, with the filler past the end.
template <class T, class Body>
TR_INLINE void along(int64_t begin, int64_t end, Body body) {
  using V = Vector<T>;
  int64_t i = begin;
  for (; i + kLanes<V> <= end; i += kLanes<V>) {
    body(i, [i](const T* row, T) __attribute__((always_inline)) { return load<V>(row + i); });
  }
  if (i == end) return;
  const auto is_inside = math::lane_mask<V>((1u << (end - i)) - 1);
  body(i, [&](const T* row, T filler) __attribute__((always_inline)) {
    return math::select(is_inside, load<V>(row + i), filler);
  });
}

// The sums of what body(offset, read) returns: in T within a tile, and in double over the tiles.
template <class T, int kSums, class Body>
TR_INLINE std::array<double, kSums> sum_along(int64_t classes, Body body) {
  std::array<double, kSums> sums{};
  for (int64_t begin = 0; begin < classes; begin += kTile) {
    Vector<T> partial[kSums] = {};
    along<T>(begin, std::min(begin + kTile, classes),
             [&](int64_t i, auto read) __attribute__((always_inline)) {
               const auto terms = body(i, read);
               TR_UNROLL
               for (int j = 0; j < kSums; ++j) partial[j] += terms.value[j];
             });
    TR_UNROLL
    for (int j = 0; j < kSums; ++j) sums[j] += sum_of_lanes(partial[j]);
  }
  return sums;
}

// Two vectors in place, which hides some of the formula's latency.
template <class T, class Formula>
TR_INLINE void change_two(T* at, Formula formula) {
  using V = Vector<T>;
  const auto [a, b] = formula(math::twin(load<V>(at), load<V>(at + kLanes<V>)));
  store(at, a), store(at + kLanes<V>, b);
}

// Asks for what lies a band past this place. It may be past the tensor, which does no harm.
template <class T>
TR_INLINE void fetch_ahead(const T* place) {
  __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(place) + kBand * sizeof(T)));
}

// Elements [first, first + count) of the key's Gumbel noise, somewhere in the buffer.
template <class T>
const T* gumbel_band(const math::Key& key, int64_t first, int64_t count, T* buffer,
                     const Upcoming& upcoming) {
  using V = Vector<T>;
  constexpr int kBlock = math::kBlockElements<T>, kStep = kLanes<V>;
  const int64_t skipped = first % kBlock, all = divide_up(skipped + count, kBlock) * kBlock;
  for (int64_t done = 0; done < all; done += kTile) {
    const int size = std::min<int64_t>(kTile, all - done);
    T* const tile = buffer + done;
    noise_tile(math::Noise::kSignedUniform, key, first - skipped + done, size, tile);
    // A loop for each logarithm, since the CPU can overlap the iterations of short ones.
    for (int i = 0; i < size; i += 2 * kStep) {
      upcoming.fetch<std::max<int>(2 * sizeof(V) / 64, 1)>((done + i) * sizeof(T) / 64);
      change_two(tile + i, [](auto two) __attribute__((always_inline)) {
        return math::exponential_of_signed(two);
      });
    }
    for (int i = 0; i < size; i += 2 * kStep) {
      change_two(tile + i, [](auto two) __attribute__((always_inline)) {
        return math::gumbel_of_exponential(two);
      });
    }
  }
  return buffer + skipped;
}

// Leaves the row's logits, less their largest, plus the noise in `scores`. Returns the largest
// score.
template <class T>
TR_INLINE T find_scores(const T* logits, const T* noise, int64_t classes, T* scores) {
  using V = Vector<T>;
  constexpr T kMasked = math::Logits::kMasked<T>;
  V high = splat<V>(math::Logits::kLeastReference<T>), top = high;
  along<T>(0, classes,
           [&](int64_t, auto read) { high = math::larger(read(logits, kMasked), high); });
  const T largest = largest_lane(high);
  along<T>(0, classes, [&](int64_t i, auto read) {
    V score = read(logits, kMasked) - largest;
    if (noise) {
      score += read(noise, 0);
    } else {
      fetch_ahead(logits + i);
    }
    store(scores + i, score);
    top = math::larger(score, top);
  });
  return noise ? largest_lane(top) : 0;
}

template <class T>
void write_one_hot(const T* scores, T top, int64_t classes, T* to) {
  using V = Vector<T>;
  bool is_found = false;
  for (int64_t i = 0; i < classes; i += kLanes<V>) {
    const uint32_t ties = is_found ? 0 : math::lane_bits(load<V>(scores + i) == top);
    store(to + i, math::select(math::lane_mask<V>(ties & -ties), splat<V>(1), 0));
    is_found |= ties != 0;
  }
}

template <class T>
TR_INLINE void find_weights(const T* scores, int64_t classes, T top, T scale, T* weights) {
  using V = Vector<T>;
  const auto weigh = [=](auto score) __attribute__((always_inline)) {
    using Two = decltype(score);
    return math::Logits::weight(score, splat<Two>(top), splat<Two>(scale));
  };
  const int64_t pairs = classes / (2 * kLanes<V>)*2 * kLanes<V>;
  for (int64_t i = 0; i < pairs; i += 2 * kLanes<V>) {
    const auto [a, b] = weigh(math::twin(load<V>(scores + i), load<V>(scores + i + kLanes<V>)));
    store(weights + i, a), store(weights + i + kLanes<V>, b);
  }
  for (int64_t i = pairs; i < classes; i += kLanes<V>)
    store(weights + i, weigh(load<V>(scores + i)));
}

// `found` holds the weights, or for a log the scores.
template <class T>
TR_INLINE void write_softmax(const RowSoftmax& job, const T* found, T top, T scale, T total,
                             T* to) {
  using V = Vector<T>;
  const int64_t classes = job.rows.classes();
  if (job.is_log) {
    const T log_total = math::log(total);
    for (int64_t i = 0; i < classes; i += kLanes<V>) {
      store(to + i, (load<V>(found + i) - top) * scale - log_total);
    }
  } else {
    const T factor = T(1 - job.unimix) / total, floor = job.unimix / classes;
    for (int64_t i = 0; i < classes; i += kLanes<V>) {
      fetch_ahead(to + i);
      store(to + i, math::fma(load<V>(found + i), factor, floor));
    }
  }
}

// Each step is taken for several rows before the next, so that their chains of sums overlap.
constexpr int kTogether = 8;

template <class T>
uint32_t run_softmax(const RowSoftmax& job) {
  const int64_t classes = job.rows.classes(), step = round_up(classes, kLanes<Vector<T>>);
  const BandReader<T> reader(job.rows);
  const math::Key key = job.key ? load_key(job.key, 0) : math::Key{};
  Faults faults{0};
  for_each_band<T, 6>(job.rows, [&](int64_t first, int64_t rows, T* const* buffers) {
    const T* const logits = reader.read(first, rows, buffers[0]);
    const BandWriter<T> soft{job.result, job.dtype, classes, first, buffers[1]};
    const BandWriter<T> hard{job.one_hot, job.dtype, classes, first, buffers[2]};
    T* const scores = buffers[3];
    T* const weights = job.is_log ? buffers[5] : scores;
    Upcoming upcoming;
    upcoming.add_whole(logits);
    upcoming.add_whole(soft.row(0));
    const T* const noise =
        job.key ? gumbel_band(key, first * classes, rows * classes, buffers[4], upcoming) : nullptr;
    for (int64_t row = 0; row < rows; row += kTogether) {
      const int count = std::min<int64_t>(kTogether, rows - row);
      T tops[kTogether], scales[kTogether], totals[kTogether];
      for (int i = 0; i < count; ++i) {
        const int64_t at = (row + i) * classes;
        tops[i] = find_scores(logits + at, noise ? noise + at : noise, classes, scores + i * step);
        scales[i] = job.rows.options.scale[first + row + i];
        if (job.one_hot) write_one_hot(scores + i * step, tops[i], classes, hard.row(row + i));
      }
      for (int i = 0; i < count; ++i) {
        find_weights(scores + i * step, classes, tops[i], scales[i], weights + i * step);
      }
      for (int i = 0; i < count; ++i) {
        totals[i] = sum_along<T, 1>(classes, [&](int64_t at, auto) __attribute__((always_inline)) {
          return math::results(load<Vector<T>>(weights + i * step + at));
        })[0];
      }
      for (int i = 0; i < count; ++i) {
        if (!(totals[i] > 0)) faults |= kNoMass;
        write_softmax(job, scores + i * step, tops[i], scales[i], totals[i], soft.row(row + i));
      }
    }
    soft.finish(rows);
    if (job.one_hot) hard.finish(rows);
  });
  return faults;
}

template <class T, bool kIsLog>
void differentiate(const SoftmaxGradient& job) {
  using V = Vector<T>;
  const int64_t classes = job.results.classes();
  const T floor = job.unimix / classes, nothing = kIsLog ? math::Logits::kMasked<T> : floor;
  const BandReader<T> of_results(job.results), of_upstream(job.upstream);
  for_each_band<T, 3>(job.results, [&](int64_t first, int64_t rows, T* const* buffers) {
    const T* results = of_results.read(first, rows, buffers[0]);
    const T* upstream = of_upstream.read(first, rows, buffers[1]);
    const BandWriter<T> writer{job.gradient, job.dtype, classes, first, buffers[2]};
    const auto share_of = [&](int64_t row, auto read) __attribute__((always_inline)) {
      return math::Share<kIsLog, V>::of(read(results + row * classes, nothing),
                                        read(upstream + row * classes, 0), floor);
    };
    T means[kTogether];
    for (int64_t row = 0; row < rows; ++row) {
      for (int i = 0; row % kTogether == 0 && i < std::min<int64_t>(kTogether, rows - row); ++i) {
        const auto [pull, shares] =
            sum_along<T, 2>(classes, [&](int64_t at, auto read) __attribute__((always_inline)) {
              const int64_t place = (row + i) * classes + at;
              fetch_ahead(results + place), fetch_ahead(upstream + place);
              fetch_ahead(writer.row(0) + place);
              const auto each = share_of(row + i, read);
              return math::results(each.pull(), each.share);
            });
        means[i] = math::mean_pull(pull, shares);
      }
      const V mean = splat<V>(means[row % kTogether]);
      const double scale = job.results.options.scale[first + row];
      T* const to = writer.row(row);
      along<T>(0, classes, [&](int64_t i, auto read) __attribute__((always_inline)) {
        store(to + i, share_of(row, read).gradient(mean) * T(scale));
      });
      if (!job.of_scale) continue;
      const auto [of_log] = sum_along<T, 1>(classes, [&](int64_t, auto read) {
        const auto each = share_of(row, read);
        return math::results(each.of_log_scale(each.gradient(mean)));
      });
      job.of_scale[first + row] = of_log / scale;
    }
    writer.finish(rows);
  });
}

}  // namespace

uint32_t run(const RowSoftmax& job) {
  return job.rows.dtype == DType::kFloat64 ? run_softmax<double>(job) : run_softmax<float>(job);
}

void run(const SoftmaxGradient& job) {
  if (job.results.dtype == DType::kFloat64) {
    job.is_log ? differentiate<double, true>(job) : differentiate<double, false>(job);
  } else {
    job.is_log ? differentiate<float, true>(job) : differentiate<float, false>(job);
  }
}

}  // namespace torchreparam::cpu
