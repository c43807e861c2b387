// Writes one result in the forms that its OutputPointers ask for. Every producing kernel ends here,
// so a fused kernel and a separate cast give the same bytes.
#pragma once

#include "groups.cuh"

namespace te_backend {

// OutputPointers with their geometry. A gated result is written as two Outputs, side by side.
struct Output : OutputPointers {
  unsigned rows, padded_rows, tile_rows;
  unsigned cols, padded_cols, tile_cols;        // of the whole matrix
  unsigned first_col, end_col, padded_end_col;  // of this part of it
  bool by_row, by_column, one_scale;

  Output() = default;
  Output(const OutputPointers& pointers, unsigned rows, unsigned cols, unsigned part = 0,
         unsigned parts = 1)
      : OutputPointers(pointers),
        rows(rows),
        padded_rows(groups.spans ? groups.tiles * kBlock : round_up(rows, kFp8Padding)),
        tile_rows(ceil_div(padded_rows, kBlock)),
        cols(cols),
        padded_cols(round_up(cols, kFp8Padding)),
        tile_cols(ceil_div(cols, kBlock)),
        first_col(cols / parts * part),
        end_col(first_col + cols / parts),
        padded_end_col(part + 1 < parts ? end_col : padded_cols),
        by_row(plain || rowwise || recorded_amax),
        by_column(transposed || column_sums),
        one_scale(expected_amax || measured_amax) {}

  size_t amax_count() const {
    return granularity == Granularity::kTile ? tile_rows * tile_cols : std::max(groups.count, 1);
  }

  // In a pass that writes nothing of this result.
  Output left_out() const {
    Output blank = *this;
    blank.measure = false;
    return blank.measuring();
  }

  // The pass that only finds this result's amax.
  Output measuring() const {
    OutputPointers pointers{};
    pointers.recorded_amax = measure ? measured_amax : Address{};
    pointers.granularity = granularity;
    pointers.groups = groups;
    return Output(pointers, rows, cols);
  }
};

// How a tile's rows, numbered as in the FP8 forms, lie in plain matrices.
struct Place {
  unsigned shift;     // to the plain row
  unsigned end;       // of the rows that exist there
  unsigned live_end;  // of those that count; results are zeros from here on
  unsigned group;
  bool starts_group;

  __device__ static Place of(const Output& out, unsigned tile_row) {
    if (!out.groups.spans) return ungrouped(out, tile_row);
    const Span span = tile_span(out.groups, tile_row);
    const unsigned first = tile_row * kBlock, end = first + span.rows;
    if (span.group < 0) return {span.first_row - first, end, first, 0, false};
    return {span.first_row - first, end, end, unsigned(span.group), span.first_tile == tile_row};
  }
  __device__ static Place ungrouped(const Output& out, unsigned tile_row) {
    return {0, out.rows, out.rows, 0, tile_row == 0};
  }
};

struct Step {
  unsigned rows, cols;
};

template <typename T>
class Writer {
 public:
  // `leads` marks the one thread that stores the scale of this tensor or tile.
  __device__ __forceinline__ void begin(const Output& out, Place place, unsigned tile_row,
                                        unsigned tile_col, bool leads) {
    const bool tiled = out.granularity == Granularity::kTile;
    slot_ = tiled ? tile_row * out.tile_cols + tile_col : place.group;
    amax_ = 0;
    known_amax_ = out.recorded_amax ? __ldcg(out.recorded_amax.as<unsigned>() + slot_) : 0;
    scale_ = 1;
    if (!out.one_scale) return;

    float amax = out.expected_amax ? out.expected_amax.as<float>()[slot_] : 0;
    if (amax == 0 && out.measured_amax) amax = out.measured_amax.as<float>()[slot_];
    scale_ = tiled ? power_of_two_scale(amax, out.e5m2) : exact_scale(amax, out.e5m2);
    if (!leads || !(tiled || (place.starts_group && tile_col == 0))) return;
    const auto store_scale = [&](Address scales, unsigned row, unsigned width, unsigned col) {
      scales.as<float>()[tiled ? row * round_up(width, 4) + col : slot_] = 1 / scale_;
    };
    if (out.rowwise) store_scale(out.rowwise_scales, tile_row, out.tile_cols, tile_col);
    if (out.transposed) store_scale(out.transposed_scales, tile_col, out.tile_rows, tile_row);
  }

  // Takes kCount lanes of 8 elements, the first at (row, col) and each `step` on from the last.
  // What lies outside the matrix is zero. The whole warp calls this, and each half of it holds one
  // block of 128 columns. The vectors are left as `write_column` needs them.
  template <int kCount>
  __device__ __forceinline__ void write_rows(const Output& out, Place place, unsigned row,
                                             unsigned col, Step step,
                                             Vector<T, kLane> (&vectors)[kCount], bool whole) {
    const auto row_of = [&](int i) { return row + i * step.rows; };
    const auto col_of = [&](int i) { return out.first_col + col + i * step.cols; };
    if (out.plain) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        store_up_to(element(out.plain.as<T>(), row_of(i) + place.shift, out.cols, col_of(i)),
                    vectors[i], row_of(i) < place.end ? out.end_col - col_of(i) : 0, whole);
      }
    }
    if (out.recorded_amax) {
      for (const auto& vector : vectors) amax_ = larger(amax_, amax_of(vector));
    }
    if (!out.rowwise && !out.transposed) return;
    for (auto& vector : vectors) vector = infinities_to_nan(vector);
    if (!out.rowwise) return;

    const auto inside = [&](int i) {
      return row_of(i) < out.padded_rows && col_of(i) < out.padded_end_col;
    };
    float scales[kCount];
    for (float& scale : scales) scale = scale_;
    if (out.granularity == Granularity::kRowBlock) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        scales[i] = power_of_two_scale(amax_across<kBlock / kLane>(amax_of(vectors[i])), out.e5m2);
        float* stored =
            element(out.rowwise_scales.as<float>(), col_of(i) / kBlock, out.padded_rows, row_of(i));
        if (inside(i) && col % kBlock == 0) *stored = invert_power_of_two(scales[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      uint8_t* bytes = element(out.rowwise.as<uint8_t>(), row_of(i), out.padded_cols, col_of(i));
      const auto words = quantize(widen(vectors[i]), scales[i], out.e5m2);
      if (inside(i)) store(reinterpret_cast<unsigned*>(bytes), words);
    }
  }

  // Takes 16 elements of a column. Each 8 lanes of the warp hold one block of 128 rows.
  __device__ __forceinline__ void write_column(const Output& out, unsigned row, unsigned col,
                                               const Floats<16>& values) const {
    col += out.first_col;
    const bool leads = row % kBlock == 0;
    if (out.column_sums) {
      float sum = 0;
      for (const float value : values.at) sum += value;
      sum = sum_across<8>(sum);
      if (leads && col < out.end_col)
        *element(out.column_sums.as<float>(), row / kBlock, out.cols, col) = sum;
    }
    if (!out.transposed) return;

    const bool inside = row < out.padded_rows && col < out.padded_end_col;
    float scale = scale_;
    if (out.granularity == Granularity::kRowBlock) {
      scale = power_of_two_scale(amax_across<8>(amax_of(values)), out.e5m2);
      if (inside && leads) {
        *element(out.transposed_scales.as<float>(), row / kBlock, out.padded_cols, col) =
            invert_power_of_two(scale);
      }
    }
    uint8_t* bytes = element(out.transposed.as<uint8_t>(), col, out.padded_rows, row);
    if (inside) store(reinterpret_cast<unsigned*>(bytes), quantize(values, scale, out.e5m2));
  }

  __device__ __forceinline__ void end(const Output& out) const {
    if (!out.recorded_amax) return;
    // Magnitudes order like their bit patterns, with NaN above all.
    const unsigned bits = __reduce_max_sync(kWholeWarp, __float_as_uint(amax_));
    if (threadIdx.x % 32 == 0 && bits > known_amax_) {
      atomicMax(out.recorded_amax.as<unsigned>() + slot_, bits);
    }
  }

 private:
  float scale_, amax_;
  unsigned known_amax_, slot_;
};

}  // namespace te_backend
