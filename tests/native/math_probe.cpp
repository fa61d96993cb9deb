// csrc/math/ and the dtype conversions as C functions, for tests/test_math.py. No torch.
#include "cpu/tile.h"
#include "math/noise.h"

using namespace torchreparam;
using cpu::load;
using cpu::store;

template <class V>
V evaluate(int function, V x) {
  if (function == 0) return math::exp(x);
  if (function == 1) return math::log(x);
  if (function == 2) return math::direction(x).cosine;
  if (function == 3) return math::direction(x).sine;
  return math::exp_of_non_positive(x);
}

template <class V>
void evaluate_all(int function, math::Real<V>* x, int64_t count) {
  for (int64_t i = 0; i < count; i += math::kLanes<V>) {
    store(x + i, evaluate(function, load<V>(x + i)));
  }
}

// The counter goes into every lane, and the answer comes from the last.
template <class V>
void philox_in(uint32_t* words, const uint32_t* key) {
  math::Quad<math::Bits<V>> quads[1], &answer = quads[0];
  for (int j = 0; j < 4; ++j) answer.word[j] = math::Bits<V>{} + words[j];
  math::philox(quads, key[0], key[1]);
  for (int j = 0; j < 4; ++j) {
    memcpy(words + j, reinterpret_cast<const char*>(answer.word + j + 1) - sizeof(math::Real<V>),
           4);
  }
}

template <class V>
void draws_in(const uint32_t* words, double* draws) {
  math::Quad<math::Bits<V>> quad;
  for (int j = 0; j < 4; ++j) quad.word[j] = math::Bits<V>{} + words[j];
  const auto made = math::normal_draws<V>(quad);
  for (int j = 0; j < math::kDraws<V>; ++j) draws[j] = load<math::Real<V>>(made.draw + j);
}

#ifdef SCALAR
using Floats = float;
using Doubles = double;
#else
using math::Doubles;
using math::Floats;
#endif

extern "C" {

void probe_function(int wide, int function, void* x, int64_t count) {
  if (wide) return evaluate_all<Doubles>(function, static_cast<double*>(x), count);
  evaluate_all<Floats>(function, static_cast<float*>(x), count);
}

void probe_philox(int wide, uint32_t* words, const uint32_t* key) {
  (wide ? philox_in<Doubles> : philox_in<Floats>)(words, key);
}

void probe_draws(int wide, const uint32_t* words, double* draws) {
  (wide ? draws_in<Doubles> : draws_in<Floats>)(words, draws);
}

void probe_convert(void* from, int from_dtype, void* to, int to_dtype, int64_t count) {
  for (int64_t i = 0; i < count; i += cpu::kTile) {
    cpu::convert(cpu::advance(from, i, DType(from_dtype)), DType(from_dtype),
                 cpu::advance(to, i, DType(to_dtype)), DType(to_dtype), cpu::kTile);
  }
}
}
