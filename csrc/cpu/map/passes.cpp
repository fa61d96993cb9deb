#include "cpu/map/passes.h"

#include <iterator>
#include <utility>

#include "math/formulas.h"
#include "math/lanes/twin.h"

namespace torchreparam::cpu {
namespace {

template <class Pass>
constexpr bool derives_apart() {
  int usual_inputs = 0;
  for (const math::Source source : Pass::kSources)
    usual_inputs += source.role != math::Source::kLogSlope;
  return usual_inputs >= 6;
}

template <math::Source::Role kRole, class T>
TR_INLINE auto load_source(const T* first, const T* second, bool underived) {
  const auto x = math::twin(load<Vector<T>>(first), load<Vector<T>>(second));
  return underived ? derive(math::kDerivation<kRole>, x) : x;
}

template <class Pass, class T, size_t... kInput>
TR_INLINE void run_pass(math::Options options, uint32_t underived, const T* const* inputs,
                        T* const* outputs, int count, std::index_sequence<kInput...>) {
  using V = Vector<T>;
  using Results = decltype(Pass::apply(options, ((void)kInput, math::Twin<V>{})...));
  static_assert(sizeof...(kInput) <= kMaxInputs && Results::kSize <= kMaxOutputs);
  // Local copies of the pointers stay in registers, for no store can change them.
  const T* from[] = {inputs[kInput]...};
  if (derives_apart<Pass>()) underived = 0;
  T* to[Results::kSize];
  std::copy_n(outputs, Results::kSize, to);
  for (int64_t i = 0; i < count; i += 2 * kLanes<V>) {
    const int64_t j = i + kLanes<V> < count ? i + kLanes<V> : i;  // an odd one out is its own twin
    const Results results =
        Pass::apply(options, load_source<Pass::kSources[kInput].role>(
                                 from[kInput] + i, from[kInput] + j, underived >> kInput & 1)...);
    TR_UNROLL
    for (int output = 0; output < Results::kSize; ++output) {
      store(to[output] + i, results.value[output].a);
      store(to[output] + j, results.value[output].b);
    }
  }
}

template <class Pass, class T>
void pass_loop(math::Options options, uint32_t underived, const T* const* inputs, T* const* outputs,
               int count) {
  run_pass<Pass>(options, underived, inputs, outputs, count,
                 std::make_index_sequence<std::size(Pass::kSources)>{});
}

template <class T, class... Pass>
TileLoop<T> find_loop(int pass, math::List<Pass...>) {
  static constexpr TileLoop<T> kLoops[] = {{pass_loop<Pass, T>, derives_apart<Pass>()}...};
  return kLoops[pass];
}

template <math::Derive kHow, class T>
void derive_loop(const T* from, T* to, int count) {
  using V = Vector<T>;
  for (int64_t i = 0; i < count; i += kLanes<V>) store(to + i, derive(kHow, load<V>(from + i)));
}

template <math::Derive kHow, class T>
void form_loop(const math::Form& form, const T* from, T* to, int count) {
  using V = Vector<T>;
  const T factor = form.factor, low = form.low, high = form.high;
  const auto for_each_twin = [&](auto derive) __attribute__((always_inline)) {
    for (int64_t i = 0; i < count; i += 2 * kLanes<V>) {
      const int64_t j = i + kLanes<V> < count ? i + kLanes<V> : i;
      const auto derived = derive(math::twin(load<V>(from + i), load<V>(from + j)));
      store(to + i, derived.a);
      store(to + j, derived.b);
    }
  };
  if (form.kind == math::Form::kExp) {
    for_each_twin([=](auto raw) __attribute__((always_inline)) {
      return derive_exp(kHow, raw, factor, low, high);
    });
  } else {
    for_each_twin([=](auto raw)
                      __attribute__((always_inline)) { return derive_softplus(kHow, raw, low); });
  }
}

}  // namespace

template <class T>
TileLoop<T> tile_loop(int pass) {
  return find_loop<T>(pass, math::Passes{});
}

template <class T>
void derive_tile(math::Derive how, const math::Form& form, const T* from, T* to, int count) {
  using math::Derive;
  if (how == Derive::kExp) return derive_loop<Derive::kExp>(from, to, count);
  if (how == Derive::kLog) return derive_loop<Derive::kLog>(from, to, count);
  if (how == Derive::kInverseRoot) return derive_loop<Derive::kInverseRoot>(from, to, count);
  if (how == Derive::kFormValue) return form_loop<Derive::kFormValue>(form, from, to, count);
  if (how == Derive::kFormLog) return form_loop<Derive::kFormLog>(form, from, to, count);
  if (how == Derive::kFormLogSlope) return form_loop<Derive::kFormLogSlope>(form, from, to, count);
  form_loop<Derive::kFormInverseRoot>(form, from, to, count);
}

template TileLoop<float> tile_loop(int);
template TileLoop<double> tile_loop(int);
template void derive_tile(math::Derive, const math::Form&, const float*, float*, int);
template void derive_tile(math::Derive, const math::Form&, const double*, double*, int);

}  // namespace torchreparam::cpu
