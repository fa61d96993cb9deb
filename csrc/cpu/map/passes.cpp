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
  return usual_inputs >= 6 || math::kIsLengthy<Pass>;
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

template <class Pass, class T, size_t... kInput>
TR_INLINE void run_lengthy_pass(math::Options options, const T* const* inputs, T* const* outputs,
                                int count, std::index_sequence<kInput...>) {
  using V = Vector<T>;
  for (int64_t i = 0; i < count; i += kLanes<V>) {
    const auto results = Pass::apply(options, load<V>(inputs[kInput] + i)...);
    static_assert(sizeof...(kInput) <= kMaxInputs && results.kSize <= kMaxOutputs);
    TR_UNROLL
    for (int output = 0; output < results.kSize; ++output) {
      store(outputs[output] + i, results.value[output]);
    }
  }
}

template <class Pass, class T>
void pass_loop(math::Options options, uint32_t underived, const T* const* inputs, T* const* outputs,
               int count) {
  constexpr bool kIsSerial = math::kIsMarked<math::Serial, Pass> && math::kSingle<T>;
  if constexpr (math::kIsLengthy<Pass> && !kIsSerial) {
    run_lengthy_pass<Pass>(options, inputs, outputs, count, math::EachSource<Pass>{});
  } else {
    run_pass<Pass>(options, underived, inputs, outputs, count, math::EachSource<Pass>{});
  }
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

// to = formula(from...), while the upcoming tiles are fetched.
template <class T, class Formula, class... From>
TR_INLINE void twin_loop(int count, const Upcoming& upcoming, T* to, Formula formula,
                         const From*... from) {
  using V = Vector<T>;
  for (int64_t i = 0; i < count; i += 2 * kLanes<V>) {
    const int64_t j = i + kLanes<V> < count ? i + kLanes<V> : i;
    upcoming.fetch<divide_up(2 * sizeof(V), 64)>(i * sizeof(T) / 64);
    const auto found = formula(math::twin(load<V>(from + i), load<V>(from + j))...);
    store(to + i, found.a);
    store(to + j, found.b);
  }
}

#define TR_FORMULA(...) [=](__VA_ARGS__) __attribute__((always_inline))

template <math::Derive... kHow, class T>
void fill_forms(FormTiles<T>& to, const T* raws, int count, Upcoming& upcoming) {
  const int loops = __builtin_popcount(to.wanted | (to.form->kind == math::Form::kExp ? 0 : 0x11));
  const int share = divide_up(upcoming.count, loops);
  const T factor = to.form->factor, low = to.form->low, high = to.form->high;
  const auto if_wanted = [&](math::Derive how, auto formula, auto... from) {
    if (!(to.wanted >> to.place(how) & 1)) return;
    twin_loop(count, upcoming.take(share), to.tiles[to.place(how)], formula, from...);
  };
  if (to.form->kind == math::Form::kExp) {
    (if_wanted(
         kHow, TR_FORMULA(auto raw) { return derive_exp(kHow, raw, factor, low, high); }, raws),
     ...);
    return;
  }
  // Short loops, since the CPU can overlap their iterations.
  alignas(64) T all_odds[kTile];
  T* const values = to.tiles[to.place(math::Derive::kFormValue)];
  twin_loop(
      count, upcoming.take(share), all_odds,
      TR_FORMULA(auto raw) { return exp_of_non_positive(-abs(raw)); }, raws);
  twin_loop(
      count, upcoming.take(share), values,
      TR_FORMULA(auto raw, auto odds) { return softplus(raw, odds) + low; }, raws, all_odds);
  ((kHow == math::Derive::kFormValue ? void()
                                     : if_wanted(
                                           kHow,
                                           TR_FORMULA(auto raw, auto odds, auto value) {
                                             return derive_softplus(kHow, raw, low, odds, value);
                                           },
                                           raws, all_odds, values)),
   ...);
}

#undef TR_FORMULA

}  // namespace

template <class T>
TileLoop<T> tile_loop(int pass) {
  return find_loop<T>(pass, math::Passes{});
}

template <class T>
void FormTiles<T>::fill(const T* raw, int count, Upcoming upcoming) {
  using math::Derive;
  fill_forms<Derive::kFormValue, Derive::kFormLog, Derive::kFormInverseRoot, Derive::kFormLogSlope>(
      *this, raw, count, upcoming);
}

template <class T>
void derive_tile(math::Derive how, const math::Form& form, const T* from, T* to, int count) {
  using math::Derive;
  if (how == Derive::kExp) return derive_loop<Derive::kExp>(from, to, count);
  if (how == Derive::kLog) return derive_loop<Derive::kLog>(from, to, count);
  if (how == Derive::kInverseRoot) return derive_loop<Derive::kInverseRoot>(from, to, count);
  FormTiles<T> formed;
  formed.form = &form;
  formed.wanted = 0;
  formed.want(how);
  formed.fill(from, count, {});
  std::copy_n(formed[how], round_up(count, kLanes<Vector<T>>), to);
}

template struct FormTiles<float>;
template struct FormTiles<double>;
template TileLoop<float> tile_loop(int);
template TileLoop<double> tile_loop(int);
template void derive_tile(math::Derive, const math::Form&, const float*, float*, int);
template void derive_tile(math::Derive, const math::Form&, const double*, double*, int);

}  // namespace torchreparam::cpu
