// The formulas of csrc/math/, each as a loop over tiles. T is float or double, and every count is
// rounded up to whole vectors.
#pragma once

#include "cpu/tile.h"

namespace torchreparam::cpu {

template <class T>
struct TileLoop {
  // `underived` has a bit for each input whose simple Derive the loop is to apply as it reads.
  void (*run)(math::Options, uint32_t underived, const T* const* inputs, T* const* outputs,
              int count);
  // A pass of many inputs is long, and faster if they are derived in loops of their own.
  bool derives_apart;
};

template <class T>
TileLoop<T> tile_loop(int pass);

// Tiles in memory that a pass is about to read or write. Making noise or applying a form needs
// little memory, so they are fetched meanwhile, a few lines at a time.
struct Upcoming {
  const char* tiles[kMaxInputs + kMaxOutputs];
  int count = 0;

  void add(const void* tile) { tiles[count++] = static_cast<const char*>(tile); }

  // For a loop that has not asked for the tile's own lines.
  void add_whole(const void* tile) {
    add(reinterpret_cast<const void*>(uintptr_t(tile) - kTile * sizeof(float)));
  }

  // Hands over some of them, so that each of several loops has its share.
  Upcoming take(int most) {
    Upcoming some;
    while (count > 0 && some.count < most) some.add(tiles[--count]);
    return some;
  }

  // What follows each tile: its own lines were asked for a tile ago, or would come too late.
  template <int kLines>
  TR_INLINE void fetch(int64_t first_line) const {
    for (int i = 0; i < count; ++i) {
      const uintptr_t next = uintptr_t(tiles[i]) + kTile * sizeof(float) + 64 * first_line;
      TR_UNROLL
      for (int line = 0; line < kLines; ++line)
        __builtin_prefetch(reinterpret_cast<const void*>(next + 64 * line));
    }
  }
};

template <class T>
void derive_tile(math::Derive how, const math::Form& form, const T* from, T* to, int count);

// All that a pass wants of one argument whose form has numbers. It is made together, for the
// derivations share most of their work.
template <class T>
struct FormTiles {
  alignas(64) T tiles[4][kTile];
  const math::Form* form;
  uint8_t wanted;

  static int place(math::Derive how) { return int(how) - int(math::Derive::kFormValue); }

  void want(math::Derive how) { wanted |= 1 << place(how); }
  const T* operator[](math::Derive how) const { return tiles[place(how)]; }
  void fill(const T* raw, int count, Upcoming upcoming);
};

// Elements [first, first + count) of the key's noise, with count <= kTile. This one writes
// exactly `count` elements.
template <class T>
void noise_tile(math::Noise kind, const math::Key& key, int64_t first, int count, T* to,
                const Upcoming& upcoming = {});

}  // namespace torchreparam::cpu
