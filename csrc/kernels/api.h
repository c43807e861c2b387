// What Python may launch. Nothing here allocates or validates: te_backend/ops does both.
#pragma once

#include <array>
#include <cstdint>

#include "launch.h"

namespace te_backend {

enum class Granularity { kTensor, kRowBlock, kTile };
enum class Activation { kSilu, kGeluTanh, kGelu, kSquaredRelu };

// Where a kernel writes a [rows, cols] result. A null address leaves that form out.
// FP8 forms have both extents padded with zeros to a multiple of 16.
struct Sink {
  Address plain;
  Address rowwise, rowwise_scales;
  Address transposed, transposed_scales;
  Address column_sums;    // FP32, one row of sums for every 128 rows
  Address expected_amax;  // sets the scale where it is positive (delayed scaling)
  Address measured_amax;  // sets the scale otherwise
  Address recorded_amax;  // raised to this result's amax
  Granularity granularity;
  bool e5m2;
  bool measure;  // fill measured_amax first, in a pass of its own
};

struct Matrix {
  DType dtype;
  int64_t rows;
  int cols;
};

// mean and bias are null for RMSNorm.
struct Norm {
  Address weight, bias, mean, rstd;
  bool zero_centered;
};

// A [token, group, head, width] view whose last stride is 1.
struct Heads {
  Address data;
  int64_t token_stride, group_stride, head_stride;
};

struct HeadLayout {
  unsigned batch, groups, queries_per_group, width;
  bool grouped;  // write [q.. k v] for each group, not all q, all k, all v
};

struct Rotation {
  Address angles;  // FP32 [sequence, width], or null for no rotation
  int width;
  bool interleaved, inverse;
};

void cast(Queue queue, Matrix shape, Address input, Sink sink);
void sum_rows(Queue queue, Matrix shape, Address partial_sums, Address output, bool accumulate);
// output = own + each of `count` matrices that lie one after another at `others`, summed in FP32.
void sum_parts(Queue queue, Matrix shape, Address own, Address others, int count, Address output,
               int output_stride);
void update_scales(Queue queue, int slots, int history_length, Address recorded, Address history,
                   Address expected, float headroom, bool most_recent);

void norm_forward(Queue queue, Matrix shape, Address input, Address addend, Address sum, Norm norm,
                  float epsilon, Sink sink);
void norm_rebuild(Queue queue, Matrix shape, Address input, Norm norm, Sink sink);
void norm_backward(Queue queue, Matrix shape, Address grad_output, Address input,
                   Address grad_residual, Norm norm, Address grad_input, int blocks,
                   Address weight_sums, Address bias_sums);

// `shape` is that of the activation's output; a gated input is twice as wide.
void activation_forward(Queue queue, Matrix shape, Activation function, bool gated, Address input,
                        Sink output, Sink input_copy);
void activation_backward(Queue queue, Matrix shape, Activation function, bool gated,
                         Address grad_output, Address input, Address input_scales, Sink grad_input,
                         Sink output);

void gather_heads(Queue queue, Matrix shape, std::array<Heads, 3> qkv, HeadLayout layout,
                  Rotation rotation, Sink sink);

void softmax_statistics(Queue queue, Matrix shape, Address logits, Address labels,
                        int64_t first_class, Address statistics);
void cross_entropy_backward(Queue queue, Matrix shape, Address logits, Address labels,
                            int64_t first_class, Address logsumexp, Address grad_loss, Sink sink);

}  // namespace te_backend
