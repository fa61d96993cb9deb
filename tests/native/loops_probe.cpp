// Every loop of csrc/cpu/ on fixed inputs, with no torch. Each result is written as a line with its
// kind, dtype, length and name, and then its elements. Arrays have no slack, for the sanitizers.
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "cpu/cpu.h"
#include "cpu/rows.h"
#include "cpu/tile.h"
#include "math/formulas.h"

using namespace torchreparam;

// In two parts, as two threads would take it.
void cpu::parallel_for(int64_t count, int64_t, const std::function<void(int64_t, int64_t)>& body) {
  if (count > 1) body(count / 2, count);
  if (count > 0) body(0, count > 1 ? count / 2 : count);
}

void cpu::check_in() {}

namespace {

constexpr DType kDTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat64};
constexpr int64_t kKey[] = {0x243f6a88, 0x85a308d3, 0x13198a2e, 0xffffffff};
constexpr double kInfinity = math::kInfinity<double>;

std::string current_case;

double uniform(double low, double high) {
  static std::mt19937_64 random;
  return low + (high - low) * ((random() >> 11) * 0x1p-53);
}

struct Array {
  DType dtype;
  int64_t count;
  std::vector<char> bytes;

  Array(DType dtype, int64_t count) : dtype(dtype), count(count), bytes(count * size_of(dtype)) {}

  template <class Element>
  Array(DType dtype, int64_t count, Element element) : Array(dtype, count) {
    const int64_t unit = 1;
    for (int64_t i = 0; i < count; ++i) {
      const double tile[cpu::kPad] = {double(element(i))};
      cpu::write_tile(tile, data(), dtype, cpu::Layout(1, &count, &unit), i, 1);
    }
  }

  template <class T = void>
  T* data() {
    return static_cast<T*>(static_cast<void*>(bytes.data()));
  }

  // `kind` is "draw" for whole numbers, "each" for the results of a map and "sum" for the others.
  void show(const char* kind, const char* name) {
    printf("%s %d %zu %s: %s\n", kind, int(dtype), bytes.size(), current_case.c_str(), name);
    fwrite(data(), 1, bytes.size(), stdout);
  }
};

Array random_array(DType dtype, int64_t count, double low, double high) {
  return {dtype, count, [&](int64_t) { return uniform(low, high); }};
}

template <class Integer>
void show_integers(const std::vector<Integer>& integers, const char* name) {
  Array(DType::kFloat64, integers.size(), [&](int64_t i) {
    return integers[i];
  }).show("draw", name);
}

DType working(DType dtype) { return dtype == DType::kFloat64 ? dtype : DType::kFloat32; }

// Later arguments are larger, so that a `low` is below its `high`. A negative scale or
// concentration counts as special: outside its domain, a polynomial has no digits to compare.
double argument_for(math::Source source, const math::Form& form, bool with_specials) {
  constexpr double kSpecials[] = {0, -0.0, kInfinity, -kInfinity, math::kNaN<double>, 1e-40, 3e38};
  if (with_specials && uniform(0, 50) < 1) return kSpecials[int(uniform(0, std::size(kSpecials)))];
  const bool is_positive =
      source.is_positive() && form.kind == math::Form::kPlain && !with_specials;
  if (source.role == math::Source::kGradient || source.index == 0)
    return uniform(is_positive ? 0 : -1, 3);
  return uniform(0.2, 0.6) + 0.5 * (source.index - 1);
}

constexpr math::Form kForms[] = {{math::Form::kPlain},
                                 {math::Form::kLog},
                                 {math::Form::kExp, 0.5, 0.3, 1.5},
                                 {math::Form::kSoftplus, 1, 0.125}};

enum Arrangement { kDense, kSpecial, kTransposed, kBroadcast };
constexpr const char* kArrangements[] = {"dense", "special", "transposed", "broadcast"};

// As data: with a copy of `run_map` inlined for each pass, Clang takes a quarter of an hour.
struct PassShape {
  int id;
  const math::Source* sources;
  int inputs, outputs;
};

template <class Pass, size_t... kInput>
constexpr PassShape shape_of(std::index_sequence<kInput...>) {
  using Results = decltype(Pass::apply({}, ((void)kInput, 0.0)...));
  return {math::kPassId<Pass>, std::data(Pass::kSources), sizeof...(kInput), Results::kSize};
}

void run_map(const PassShape& pass, DType dtype, Arrangement arrangement, const math::Form& form) {
  constexpr int64_t kColumns = 53, kRows = 21;
  Map map{pass.id, {}, dtype == DType::kFloat64, 2, {kColumns, kRows}};
  map.options.formed = form.kind == math::Form::kPlain ? 0 : 0xFF;
  map.options.numbered = form.has_numbers() ? 0xFF : 0;
  map.key = kKey;
  std::vector<Array> arrays;
  arrays.reserve(kMaxInputs + kMaxOutputs);
  const auto add_operand = [&](auto element) -> Operand& {
    const int place = map.operand_count();
    const bool columns = arrangement != kBroadcast || place % 4 < 2;
    const bool rows = arrangement != kBroadcast || place % 2 == 0;
    Array& array =
        arrays.emplace_back(dtype, (columns ? kColumns : 1) * (rows ? kRows : 1), element);
    Operand& operand = map.operands[place] = {array.data(), dtype};
    operand.strides[0] = arrangement == kTransposed ? kRows : columns;
    operand.strides[1] = arrangement == kTransposed ? 1 : rows * (columns ? kColumns : 1);
    return operand;
  };
  for (int input = 0; input < pass.inputs; ++input) {
    const math::Source source = pass.sources[input];
    Operand& operand =
        add_operand([&](int64_t) { return argument_for(source, form, arrangement == kSpecial); });
    map.derive(operand, source, form);
    if (source.role == math::Source::kNoise) {
      operand = {nullptr, dtype, {}, true, 0, {1, kColumns}};
      map.noise = math::Noise(source.index);
    }
    ++map.input_count;
  }
  for (; map.output_count < pass.outputs; ++map.output_count)
    add_operand([](int64_t) { return 0; });
  map.coalesce();
  cpu::run(&map, 1);
  for (int i = map.input_count; i < map.operand_count(); ++i) arrays[i].show("each", "output");
}

template <class... Pass>
void run_maps(DType dtype, math::List<Pass...>) {
  static constexpr PassShape kPasses[] = {shape_of<Pass>(math::EachSource<Pass>{})...};
  for (const Arrangement arrangement : {kDense, kSpecial, kTransposed, kBroadcast}) {
    for (const math::Form& form : kForms) {
      for (const PassShape& pass : kPasses) {
        current_case = "pass " + std::to_string(pass.id) + ", " + kArrangements[arrangement] +
                       ", form " + std::to_string(form.kind);
        run_map(pass, dtype, arrangement, form);
      }
    }
  }
}

// A seventh of the classes are masked.
struct Parameter {
  Array array;
  Rows rows;

  Parameter(DType dtype, bool is_logits, int64_t count, int64_t classes)
      : array(dtype, count * classes,
              [&](int64_t i) {
                if (i % classes % 7 == 5) return is_logits ? -kInfinity : 0;
                return is_logits ? uniform(-3, 3) : uniform(0.1, 2);
              }),
        rows{array.data(), dtype, is_logits, 2, {classes, count}, {1, classes}, count, 0x1p-63} {}
};

void require_no_fault(uint32_t faults) {
  if (faults == 0) return;
  fprintf(stderr, "%s: faults %u\n", current_case.c_str(), faults);
  exit(1);
}

void run_draws(const Rows& rows, int64_t draws, bool distinct) {
  const DType real = working(rows.dtype);
  std::vector<int64_t> index(rows.count * draws);
  std::vector<math::Mass<double>> masses(rows.count);
  Array log_prob(real, index.size()), entropy(real, rows.count);
  const Picks picks{index.data(), draws, 1, draws, distinct};
  require_no_fault(cpu::run(RowScan{rows, picks, kKey, nullptr, log_prob.data(),
                                    distinct ? nullptr : entropy.data(), masses.data()}));
  Array of_log_prob = random_array(real, index.size(), -1, 1);
  Array of_entropy = random_array(real, rows.count, -1, 1);
  Array gradient(rows.dtype, rows.count * rows.classes());
  require_no_fault(cpu::run(RowGradient{rows, picks, masses.data(), of_log_prob.data(),
                                        distinct ? nullptr : of_entropy.data(), gradient.data()}));
  show_integers(index, distinct ? "distinct classes" : "classes");
  log_prob.show("sum", "log-prob");
  if (!distinct) entropy.show("sum", "entropy");
  gradient.show("sum", "gradient");
}

void run_counts(const Rows& rows) {
  std::vector<int64_t> totals(rows.count);
  for (int64_t i = 0; i < rows.count; ++i) totals[i] = i % 2 ? 20 : 100000;
  Array counts(DType::kFloat64, rows.count * rows.classes()), log_prob(counts.dtype, rows.count);
  require_no_fault(cpu::run(RowCounts{rows, 1, totals.data(), kKey, counts.data<double>()}));
  CountScore job{rows, rows};
  job.counts.data = counts.data();
  job.counts.dtype = counts.dtype;
  Array upstream = random_array(counts.dtype, rows.count, -1e-5, 1e-5);
  Array gradient(rows.dtype, counts.count);
  require_no_fault(cpu::find_log_probs(job, log_prob.data<double>()));
  require_no_fault(cpu::find_gradient(job, upstream.data<double>(), gradient.data()));
  counts.show("draw", "counts");
  Array rounded(working(rows.dtype), rows.count);  // which is as many digits as it has
  if (rounded.dtype == log_prob.dtype) {
    std::copy_n(log_prob.data<double>(), rows.count, rounded.data<double>());
  } else {
    std::copy_n(log_prob.data<double>(), rows.count, rounded.data<float>());
  }
  rounded.show("sum", "log-prob of counts");
  gradient.show("sum", "gradient of counts");
}

// Every row of p is paired with the one row of q, whose gradient is a sum.
void run_pairs(const Rows& p, bool q_is_logits) {
  Parameter q(p.dtype, q_is_logits, 1, p.classes());
  q.rows.count = q.rows.sizes[1] = p.count;
  q.rows.strides[1] = 0;
  std::vector<math::Divergence<double>> kept(p.count);
  const RowPairs pairs{p, q.rows, kept.data()};
  Array kl(working(p.dtype), p.count), upstream = random_array(kl.dtype, p.count, -1, 1);
  Array of_p(p.dtype, p.count * p.classes()), of_q(DType::kFloat64, p.classes());
  require_no_fault(cpu::find_kl(pairs, kl.data()));
  PairGradient job{pairs, upstream.data(), {p, false}, {q.rows, true}};
  job.of_p.rows.data = of_p.data();
  job.of_q.rows.data = of_q.data();
  job.of_q.rows.dtype = of_q.dtype;
  cpu::run(job);
  kl.show("sum", "KL");
  of_p.show("sum", "KL's gradient of p");
  Array(kl.dtype, of_q.count, [&](int64_t i) {
    return of_q.data<double>()[i];
  }).show("sum", "KL's gradient of q");
}

// The rows at a temperature, and with what each kind of option keeps of them.
void run_options(Rows rows) {
  const int64_t classes = rows.classes(), words = math::words_for(classes);
  std::vector<uint32_t> listed(rows.count * words), masked(listed.size()), kept(listed.size());
  std::vector<int64_t> index(rows.count * 3);
  for (size_t i = 0; i < index.size(); ++i) index[i] = i % 3 ? i * 31 % (classes + 1) - 1 : 0;
  cpu::run(ListPacking{index.data(), rows.count, 3, classes, listed.data()});
  std::vector<uint8_t> bools(rows.count * classes);
  for (size_t i = 0; i < bools.size(); ++i) bools[i] = i % classes % 5 != 3;
  Rows mask = rows;
  mask.data = bools.data();
  cpu::run(MaskPacking{mask, masked.data()});
  show_integers(listed, "listed classes");
  show_integers(masked, "mask");
  for (const math::Limits limits : {math::Limits{2}, {kInfinity, 0.9}, {40, 0.8, 0.1}}) {
    rows.options = {{1.25}, masked.data(), words};
    cpu::run(RowFilter{rows, {limits.top_k}, {limits.top_p}, {limits.min_p}, kept.data()});
    show_integers(kept, "kept classes");
  }
  rows.options.kept = kept.data();
  run_draws(rows, 1, false);
  run_pairs(rows, true);
}

void run_rows(DType dtype, bool is_logits, int64_t classes) {
  current_case = std::to_string(classes) + (is_logits ? " logits" : " weights");
  const Parameter parameter(dtype, is_logits, classes < 100 ? 37 : 3, classes);
  run_draws(parameter.rows, 1, false);
  run_draws(parameter.rows, 20, false);
  if (classes >= 3) run_draws(parameter.rows, 3, true);
  run_counts(parameter.rows);
  if (is_logits) run_options(parameter.rows);
  for (const bool q_is_logits : {false, true}) run_pairs(parameter.rows, q_is_logits);
}

}  // namespace

int main() {
  current_case = "Philox";
  std::vector<uint32_t> words(4096);
  cpu::philox_words(load_key(kKey, 0), words.size(), words.data());
  show_integers(words, "words");
  for (const DType dtype : kDTypes) {
    run_maps(dtype, math::Passes{});
    current_case = "Gamma draws";
    Array logs(working(dtype), 1301, [](int64_t i) { return std::ldexp(1 + i % 7, i % 29 - 14); });
    cpu::run(GammaDraws{kKey, dtype == DType::kFloat64, logs.count, logs.data()});
    logs.show("each", "relative logs");
    for (const int64_t classes : {1, 3, 16, 32, 33, 64, 65, 512, 520, 1501}) {
      for (const bool is_logits : {false, true}) run_rows(dtype, is_logits, classes);
    }
    current_case = "logits enough for a histogram";
    run_options(Parameter(dtype, true, 2, 4100).rows);
  }
}
