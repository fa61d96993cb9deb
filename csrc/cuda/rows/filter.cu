// top_k, top_p and min_p, with no sort. A team takes a row.
//
// A logit has a key, an integer in the same order, and a cutoff's key is found three bits at a
// time. Each round adds up, for every value of the next digit, the classes that share the digits so
// far. Rows whose threads reduce together take the same rounds, and none if no limit is on.
#include "cuda/rows/row.cuh"

namespace torchreparam::cuda {
namespace {

using math::kInfinity;
using math::kWordClasses;

constexpr int kDigitBits = 3, kDigits = 1 << kDigitBits;

struct FourSums {
  double at[4];

  TR_DEVICE FourSums operator+(FourSums b) const {
    return {{at[0] + b.at[0], at[1] + b.at[1], at[2] + b.at[2], at[3] + b.at[3]}};
  }
};

// The bits of a float that are 0 in every number of this dtype.
constexpr int unused_bits(DType dtype) {
  return dtype == DType::kBFloat16 ? 16 : dtype == DType::kFloat16 ? 13 : 0;
}

template <class T>
struct Filter {
  using Cutoff = math::Cutoff<T>;
  using Key = math::Bits<T>;
  static constexpr int kBits = 8 * sizeof(T);
  static constexpr Key kSign = Key{1} << (kBits - 1);

  const Team& team;
  Row row;
  Rule<T, math::Logits> rule;
  double scale;
  int unused;
  T largest = -kInfinity<T>;

  // Both zeros have one key.
  TR_DEVICE Key key_of(T entry) const {
    const Key bits = math::to_bits(entry + T(0));
    return (bits & kSign ? ~bits : bits | kSign) >> unused;
  }

  TR_DEVICE T entry_of(Key key) const {
    const Key whole = key << unused;
    return math::bit_cast<T>(whole & kSign ? whole ^ kSign : ~key << unused);
  }

  // Calls body(entry) for this lane's share of the row.
  template <class Body>
  TR_DEVICE void each_entry(Body body) const {
#pragma unroll 1
    for (int64_t first = team.lane * kChunk; first < row.classes; first += team.lanes * kChunk) {
      const Chunk<T> chunk = rule.entries(row, {first, 1});
#pragma unroll
      for (const T entry : chunk.at) body(entry);
    }
  }

  // Returns whether the row has mass, and holds no NaN or +inf.
  TR_DEVICE bool find_largest() {
    each_entry(
        [&](T entry) { largest = std::fmax(entry == entry ? entry : kInfinity<T>, largest); });
    largest = team.reduce(largest, Larger{});
    return math::abs(largest) < kInfinity<T>;
  }

  // The fewest in rank order, of those that `among` keeps, whose mass or else whose count is
  // needed_of(that of all). Weights are in double, as on a CPU.
  template <bool kByMass, class Needed>
  TR_DEVICE Cutoff search(Cutoff among, Needed needed_of) const {
    const auto weight_of = [&](T entry) {
      return kByMass ? math::Logits::weight<double>(entry, largest, scale) : 1;
    };
    Key found = 0;
    double needed = -1;
#pragma unroll 1
    for (int shift = (kBits - unused - 1) / kDigitBits * kDigitBits; shift >= 0;
         shift -= kDigitBits) {
      FourSums halves[2] = {};
      const auto add = [&](T entry, double times) {
        const Key digits = key_of(entry) >> shift;
        if (digits >> kDigitBits != found) return;
        const double weight = weight_of(entry) * times;
#pragma unroll
        for (int i = 0; i < kDigits; ++i)
          halves[i / 4].at[i % 4] += digits % kDigits == Key(i) ? weight : 0;
      };
      each_entry([&](T entry) {
        if (entry > among.entry) add(entry, 1);
      });
      if (team.lane == 0 && among.ties > 0) add(among.entry, among.ties);
      halves[0] = team.reduce(halves[0]);
      halves[1] = team.reduce(halves[1]);
      double all = 0;
#pragma unroll
      for (int i = kDigits - 1; i >= 0; --i) all += halves[i / 4].at[i % 4];
      // Rounding may have left a little more to find than these classes have.
      needed = math::smaller(needed < 0 ? needed_of(all) : needed, all);
      double sum = 0, above = 0;
      int digit = kDigits - 1;
#pragma unroll
      for (int i = kDigits - 1; i > 0; --i) {
        sum += halves[i / 4].at[i % 4];
        if (sum < needed) above = sum, digit = i - 1;
      }
      needed -= above;
      found = found << kDigitBits | digit;
    }
    return needed > 0 ? Cutoff::reaching(entry_of(found), weight_of(entry_of(found)), needed)
                      : Cutoff{};
  }

  TR_DEVICE void keep_as_given(uint32_t* kept) const {
    for (int64_t word = team.lane; team.live && word * kWordClasses < row.classes;
         word += team.lanes) {
      const int64_t left = row.classes - word * kWordClasses;
      const uint32_t all = left < kWordClasses ? (1u << left) - 1 : ~0u;
      kept[word] = rule.kept ? rule.kept[word] & all : all;
    }
  }

  // A row that is not `narrowed` keeps what it was given.
  TR_DEVICE void write(bool narrowed, Cutoff cutoff, uint32_t* kept) const {
    int64_t ties_before = 0;
#pragma unroll 1
    for (int64_t word = team.lane; word - team.lane < math::words_for(row.classes);
         word += team.lanes) {
      uint32_t above = 0, ties = 0;
#pragma unroll 1
      for (int i = 0; i < kWordClasses; i += kChunk) {
        const Span span{word * kWordClasses + i, 1};
        const Chunk<T> chunk = rule.entries(row, span);
#pragma unroll
        for (int j = 0; j < kChunk; ++j) {
          const bool stays = narrowed ? chunk.at[j] > cutoff.entry
                                      : span[j] < row.classes && math::is_kept(rule.kept, span[j]);
          above |= uint32_t(stays) << (i + j);
          ties |= uint32_t(narrowed && chunk.at[j] == cutoff.entry) << (i + j);
        }
      }
      int64_t wanted = cutoff.ties - team.scan(int64_t{__popc(ties)}, ties_before);
      if (team.live && word * kWordClasses < row.classes)
        kept[word] = above | math::take_lowest(ties, wanted);
    }
  }
};

template <class T>
void filter_rows(const RowFilter& job) {
  const Table rows = Table::of(job.rows);
  const PerRow top_k = job.top_k, top_p = job.top_p, min_p = job.min_p;
  const int unused = unused_bits(job.rows.dtype);
  uint32_t* const kept = job.kept;
  for_each_team(rows.count, rows.lanes, [=] __device__(const Team& team, int64_t row) {
    const math::Limits limits{top_k[row], top_p[row], min_p[row]};
    const bool by_count = limits.top_k < rows.classes(), by_mass = limits.top_p < 1;
    Filter<T> filter{team, rows[row], {rows.options, row}, rows.options.scale[row], unused};
    const bool is_on = by_count || by_mass || limits.min_p > 0;
    uint32_t* const own = kept + row * math::words_for(rows.classes());
    if (!team.any_in_step(is_on)) return filter.keep_as_given(own);
    const bool narrowed = filter.find_largest() && is_on;
    math::Cutoff<T> cutoff;
    if (team.any_in_step(by_count)) {
      const auto found = filter.template search<false>(
          {}, [&](double) { return math::larger(limits.top_k, 1.0); });
      if (narrowed && by_count) cutoff = found;
    }
    if (team.any_in_step(by_mass)) {
      const auto found =
          filter.template search<true>(cutoff, [&](double all) { return limits.needed_mass(all); });
      if (narrowed && by_mass) cutoff = cutoff.stricter(found);
    }
    if (narrowed && limits.min_p > 0) {
      cutoff = cutoff.stricter(math::Cutoff<T>::within(limits.min_p, filter.largest, filter.scale));
    }
    filter.write(narrowed, cutoff, own);
  });
}

}  // namespace

void run(const RowFilter& job) {
  job.rows.dtype == DType::kFloat64 ? filter_rows<double>(job) : filter_rows<float>(job);
}

}  // namespace torchreparam::cuda
