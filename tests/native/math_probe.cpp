// csrc/math/ and the dtype conversions as a program, so that an emulator can run it. No torch.
//
//   math_probe COMMAND BITS [ARGUMENTS]
//
// BITS is 32 or 64. Each command maps binary input to binary output.
#include <cstdio>
#include <random>
#include <string>
#include <vector>

#include "cpu/tile.h"
#include "functions.h"
#include "math/random/noise.h"

using namespace torchreparam;
using cpu::load;
using cpu::store;
using math::kLanes;

template <class T>
std::vector<T> read_input() {
  std::vector<T> input;
  for (T each; fread(&each, sizeof(T), 1, stdin) == 1;) input.push_back(each);
  return input;
}

template <class T>
void write_output(const std::vector<T>& output) {
  fwrite(output.data(), sizeof(T), output.size(), stdout);
}

template <class V, class Function>
void evaluate(Function function, const math::Real<V>* x, math::Real<V>* y, size_t count) {
  for (size_t i = 0; i < count; i += kLanes<V>) store(y + i, function(load<V>(x + i)));
}

// Infinite unless an infinity or a NaN stands just where the exact value, once rounded, has one.
template <class T, class Wide>
double error_in_ulp(T found, Wide exact) {
  if (!std::isfinite(found) || !std::isfinite(T(exact))) {
    return found == T(exact) || (found != found && exact != exact) ? 0 : math::kInfinity<double>;
  }
  T magnitude = std::abs(exact);
  if (magnitude > std::abs(exact)) magnitude = math::bit_cast<T>(math::to_bits(magnitude) - 1);
  const T binade = math::bit_cast<T>(math::to_bits(magnitude) & math::to_bits(math::kInfinity<T>));
  const Wide unit =
      Wide(std::max(binade, math::kSmallestNormal<T>)) * std::numeric_limits<T>::epsilon();
  return std::abs(found - exact) / unit;
}

// Random doubles: any bits, or uniform where the functions vary, or close to 1.
double sampled_argument(uint64_t index) {
  static std::mt19937_64 random;
  const uint64_t bits = random();
  const double unit = int64_t(bits) * 0x1p-63;
  const double choices[] = {math::bit_cast<double>(bits), unit, unit * 3, unit * 750,
                            1 + std::ldexp(unit, -int(index / 5 % 52))};
  return choices[index % 5];
}

// The worst error in ulp, its argument, and the number of arguments inside the domain. Floats go
// through their bit patterns in `count` even steps, so 2^32 is all of them.
template <class V, class Ours, class Exact>
std::vector<double> sweep(double low, double high, Ours ours, Exact exact, uint64_t count) {
  using T = math::Real<V>;
  using Wide = std::conditional_t<math::kSingle<V>, double, long double>;
  const uint32_t step = (uint64_t{1} << 32) / count | 1;
  double worst = 0.5, where = 0, tried = 0;
  T x[cpu::kTile], y[cpu::kTile];
  for (uint64_t first = 0; first < count; first += cpu::kTile) {
    int inside = 0;
    for (int i = 0; i < cpu::kTile; ++i) {
      const uint32_t bits = uint32_t(first + i) * step;
      x[i] = math::kSingle<V> ? math::bit_cast<float>(bits) : T(sampled_argument(first + i));
      inside += (x[i] >= T(low)) & (x[i] <= T(high));
    }
    if (inside == 0) continue;
    tried += inside;
    evaluate<V>(ours, x, y, cpu::kTile);
    for (int i = 0; i < cpu::kTile; ++i) {
      if (!(x[i] >= T(low) && x[i] <= T(high))) continue;
      const Wide right = exact(Wide(x[i]));
      if (y[i] == T(right)) continue;  // the usual case, and within half an ulp
      const double error = error_in_ulp(y[i], right);
      if (error > worst) worst = error, where = x[i];
    }
  }
  return {worst, where, tried};
}

// The same four words in every lane.
template <class V>
math::Quad<math::Bits<V>> quad_of(const std::vector<uint32_t>& words) {
  std::vector<math::Bits<math::Real<V>>> lanes;
  for (int j = 0; j < 4; ++j) lanes.insert(lanes.end(), kLanes<V>, words[j]);
  return load<math::Quad<math::Bits<V>>>(lanes.data());
}

template <class V>
void run(const std::string& command, char** arguments) {
  using T = math::Real<V>;
  const auto answer = [&](const char* name, auto ours) {
    if (command != name) return;
    std::vector<T> x = read_input<T>();
    evaluate<V>(ours, x.data(), x.data(), x.size());
    write_output(x);
  };
  probe::for_each_special(answer);
  probe::for_each_function([&](const char* name, double low, double high, auto ours, auto exact) {
    if (command != name || !arguments[0]) return answer(name, ours);
    write_output(sweep<V>(low, high, ours, exact, atoll(arguments[0])));
  });
  if (command == "philox") {  // a counter and a key -> each word of each lane
    const auto input = read_input<uint32_t>();
    math::Quad<math::Bits<V>> quads[] = {quad_of<V>(input)};
    math::philox(quads, input[4], input[5]);
    fwrite(quads, sizeof(quads), 1, stdout);
  } else if (command == "draws") {  // four words -> each draw of each lane
    const auto draws = math::normal_draws<V>(quad_of<V>(read_input<uint32_t>()));
    fwrite(&draws, sizeof(draws), 1, stdout);
  } else if (command == "convert") {  // whole tiles, from one DType to another
    const auto from = DType(atoi(arguments[0])), to = DType(atoi(arguments[1]));
    std::vector<char> input = read_input<char>(), tile(cpu::kTile * size_of(to));
    for (size_t i = 0; i < input.size(); i += cpu::kTile * size_of(from)) {
      cpu::convert(&input[i], from, tile.data(), to, cpu::kTile);
      write_output(tile);
    }
  } else if (command == "name") {
    printf("%s %d", TR_INSTRUCTION_SET, kLanes<V>);
  }
}

int main(int, char** arguments) {
#ifdef SCALAR
  const auto run_floats = run<float>, run_doubles = run<double>;
#else
  const auto run_floats = run<math::Floats>, run_doubles = run<math::Doubles>;
#endif
  (atoi(arguments[2]) == 32 ? run_floats : run_doubles)(arguments[1], arguments + 3);
}
