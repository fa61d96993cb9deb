// The formulas of csrc/math/, each as a loop over tiles. T is float or double, and every count is
// rounded up to whole vectors.
#pragma once

#include "cpu/tile.h"

namespace torchreparam::cpu {

// A pass of many inputs is long, and faster if they are derived in loops of their own.
constexpr bool derives_apart(int inputs) { return inputs >= 6; }

// `underived` has a bit for each input whose Derive the loop is to apply as it reads.
template <class T>
using TileLoop = void (*)(math::Options, uint32_t underived, const T* const* inputs,
                          T* const* outputs, int count);

template <class T>
TileLoop<T> tile_loop(int pass);

template <class T>
void derive_tile(math::Derive how, const T* from, T* to, int count);

// Elements [first, first + count) of the key's Normal noise, with count <= kTile. This one writes
// exactly `count` elements.
template <class T>
void noise_tile(const math::Key& key, int64_t first, int count, T* to);

}  // namespace torchreparam::cpu
