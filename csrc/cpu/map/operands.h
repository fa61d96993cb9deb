// One box of an operand, tile by tile: a Reader for an input, and a Writer for an output.
#pragma once

#include <vector>

#include "cpu/map/partition.h"
#include "cpu/map/passes.h"
#include "cpu/pace.h"

namespace torchreparam::cpu {

template <class T>
class Reader {
 public:
  void open(const Map& map, const Operand& operand, const Box& box, bool derives_apart) {
    operand_ = &operand;
    period_ = 0;
    form_ = &map.forms[operand.form];
    derives_ = derives_apart && is_simple(operand.derive);
    if (!operand.data && !operand.is_noise) {
      std::fill_n(buffer_, round_up(std::min<int64_t>(box.elements, kTile), kPad), T{});
      period_ = 1;
      return;
    }
    layout_ = box.layout(operand.strides);
    offset_ = box.offset(operand.strides);
    if (operand.is_noise) {
      key_ = load_key(map.key, map.stream);
      noise_ = map.noise;
    } else {
      keep_if_periodic(box);
    }
  }

  const T* read(int64_t position, int count) {
    if (period_ > 0) return period_ == 1 ? buffer_ : buffer_ + position % period_;
    const T* tile = fetch(position, count, buffer_);
    if (!derives_) return tile;
    derive_tile(operand_->derive, *form_, tile, buffer_, count);
    return buffer_;
  }

  bool is_noise() const { return operand_->is_noise; }
  bool is_in_place(const T* tile) const { return period_ == 0 && tile != buffer_; }

  // In place of `read`, for noise.
  const T* draw(int64_t position, int count, Upcoming& upcoming) {
    T* const kept = static_cast<T*>(operand_->data);
    const int64_t offset = count % kPad == 0 ? layout_.contiguous_offset(position, count) : -1;
    if (offset >= 0) {
      T* const to = kept ? kept + offset_ + offset : buffer_;
      if (kept) upcoming.add(to);
      noise_tile(noise_, key_, offset_ + offset, count, to, upcoming);
      return to;
    }
    // A box that is one element wide has no two neighbours in the stream.
    const bool in_runs = layout_.strides[0] == 1;
    layout_.for_each_rectangle(
        position, count, [&](int64_t first, int64_t done, int64_t rows, int64_t columns) {
          const int64_t run = in_runs ? columns : 1;
          for (int64_t i = 0; i < rows * columns; i += run) {
            const int64_t within =
                i / columns * layout_.strides[1] + i % columns * layout_.strides[0];
            noise_tile(noise_, key_, offset_ + first + within, run, buffer_ + done + i);
          }
        });
    std::fill(buffer_ + count, buffer_ + round_up(count, kPad), T{});
    if (kept) write_tile(buffer_, kept + offset_, kDType<T>, layout_, position, count);
    return buffer_;
  }

  // Whether `read` leaves it to the pass to derive, or to FormTiles.
  bool is_underived() const { return period_ == 0 && !derives_ && is_simple(operand_->derive); }
  bool is_unformed() const { return period_ == 0 && is_by_form(operand_->derive); }

  bool needs_no_buffer() const {
    return period_ == 0 && !derives_ && !is_unformed() && !operand_->is_noise &&
           operand_->dtype == kDType<T> && layout_.is_one_run();
  }

 private:
  const T* fetch(int64_t position, int count, T* to) {
    return read_tile(advance(operand_->data, offset_, operand_->dtype), operand_->dtype, layout_,
                     position, count, to);
  }

  // A parameter that repeats through the box is read, converted and derived once. The buffer then
  // holds enough repeats for a tile to start anywhere in the first.
  void keep_if_periodic(const Box& box) {
    const int outer = layout_.sizes[1] == 1 ? 0 : layout_.dims - 1;
    const int64_t period = box.elements / layout_.sizes[outer];
    if (layout_.strides[outer] != 0 || period > kRun) return;
    for (int done = 0; done < period; done += kTile) {
      const int count = std::min<int64_t>(kTile, period - done);
      const T* tile = fetch(done, count, buffer_ + done);
      if (operand_->derive != math::Derive::kNothing) {
        derive_tile(operand_->derive, *form_, tile, buffer_ + done, count);
      } else if (tile != buffer_ + done) {
        std::copy_n(tile, count, buffer_ + done);
      }
    }
    const int64_t length = std::min(period + kTile, round_up(box.elements, kPad));
    if (period == 1) {
      const auto same = math::splat<Vector<T>>(buffer_[0]);
      for (int64_t i = 0; i < length; i += kLanes<Vector<T>>) store(buffer_ + i, same);
    } else {
      for (int64_t filled = period; filled < length; filled *= 2) {
        std::copy_n(buffer_, std::min(filled, length - filled), buffer_ + filled);
      }
    }
    period_ = period;
  }

  alignas(64) T buffer_[kRun + kTile + kPad];
  const Operand* operand_;
  Layout layout_;
  int64_t offset_;
  int64_t period_;  // 0 unless the buffer holds all that the box needs
  bool derives_;
  const math::Form* form_;
  math::Noise noise_;
  math::Key key_;
};

// Where one box leaves an output: in the tensor, or among the partial sums.
struct Target {
  void* data;  // of the box's first element
  DType dtype;
  const int64_t* strides;
};

template <class T>
class Writer {
 public:
  void open(const Target& target, const Box& box) {
    target_ = target;
    sums_.clear();
    if (!target.data) return;
    int64_t kept[kMaxDims], dense_strides[kMaxDims], count = 1;
    for (int dim = 0; dim < box.dims; count *= kept[dim++]) {
      kept[dim] = target.strides[dim] == 0 ? 1 : box.extents[dim];
      dense_strides[dim] = target.strides[dim] == 0 ? 0 : count;
    }
    layout_ = Layout(box.dims, kept, target.strides);
    if (count == box.elements) return;
    sum_layout_ = box.layout(dense_strides);
    sum_count_ = count;
    sums_.resize(round_up(count, kPad));
  }

  bool needs_no_buffer() const {
    return target_.data && sums_.empty() && target_.dtype == kDType<T> && layout_.is_one_run();
  }

  // Where the pass is to write this tile.
  T* begin_tile(int64_t position, int count) {
    in_place_ = false;
    if (!target_.data || !sums_.empty() || target_.dtype != kDType<T> || count % kPad)
      return buffer_;
    const int64_t offset = layout_.contiguous_offset(position, count);
    in_place_ = offset >= 0;
    return in_place_ ? static_cast<T*>(target_.data) + offset : buffer_;
  }

  bool is_in_place() const { return in_place_; }

  void end_tile(int64_t position, int count) {
    if (!sums_.empty()) {
      add_tile(buffer_, sums_.data(), sum_layout_, position, count);
    } else if (target_.data && !in_place_) {
      write_tile(buffer_, target_.data, target_.dtype, layout_, position, count);
    }
  }

  void close() {
    for (int64_t done = 0; !sums_.empty() && done < sum_count_; done += kTile) {
      pace();
      write_tile(sums_.data() + done, target_.data, target_.dtype, layout_, done,
                 std::min<int64_t>(kTile, sum_count_ - done));
    }
  }

 private:
  alignas(64) T buffer_[kTile] = {};
  Target target_;
  Layout layout_;
  bool in_place_;
  // Sums are kept in double whatever T is, and rounded once.
  std::vector<double> sums_;
  Layout sum_layout_;
  int64_t sum_count_;
};

}  // namespace torchreparam::cpu
