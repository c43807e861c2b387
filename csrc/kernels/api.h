// What Python may launch. Nothing here allocates or validates: te_backend/ops does both.
#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "launch.h"

namespace te_backend {

enum class Granularity { kTensor, kRowBlock, kTile };
enum class Activation { kSilu, kGeluTanh, kGelu, kSquaredRelu, kQuickGelu };
enum class Normalize { kNone, kAll, kChosen };

constexpr int kMostGroups = 1024;

// The table that `plan_groups` fills, as groups.cuh lays it out. Null where rows have no groups.
struct Groups {
  Address spans;
  int count, tiles;
};

// Where a kernel writes a [rows, cols] result. A null address leaves that form out.
// FP8 forms have both extents padded with zeros to a multiple of 16.
struct OutputPointers {
  Address plain;
  Address rowwise, rowwise_scales;
  Address transposed, transposed_scales;
  Address column_sums;    // FP32, one row of sums for every 128 rows
  Address expected_amax;  // sets the scale where it is positive (delayed scaling)
  Address measured_amax;  // sets the scale otherwise
  Address recorded_amax;  // raised to this result's amax
  Granularity granularity;
  bool e5m2;
  bool measure;   // fill measured_amax first, in a pass of its own
  Groups groups;  // each has an amax and a scale of its own, where a tensor would have one
};

struct Matrix {
  DType dtype;
  int64_t rows;
  int cols;
};

// A grouped GEMM's operand as it lies in memory, padding included. Only FP8 has scales.
struct GemmMatrix {
  DType dtype;
  int rows, cols;
  Address data, scales;
};

// mean and bias are null for RMSNorm.
struct Norm {
  Address weight, bias, mean, rstd;
  bool zero_centered;
};

// A gated activation is function(min(a, limit)) * (clamp(b, -limit, limit) + offset).
struct Gate {
  float limit, offset;
};

// An activation and what it reads. A gated one's input is twice as wide as its output.
struct ActivationCall {
  Activation function;
  bool gated;
  Gate gate;
  Address input, input_scales;  // it has scales if it is the FP8 copy
  Address bias;                 // joins a plain input, and the sum is rounded
  Address weights;              // FP32; they multiply the rows
  // Forward leaves the input's amax here, in kAmaxParts parts for each tile of the output. With it,
  // backward can measure its result without reading most of the input.
  Address tile_amax;
};

constexpr int kAmaxParts = 8;

// An element stays, times `scale`, if its 16 random bits reach `threshold`.
struct Dropout {
  Address seed;  // 64 bits
  unsigned threshold;
  float scale;
};

// A bias for each group of rows, which is added times the row's FP32 weight.
struct RowBiases {
  Address values, weights;
  Groups groups;
};

// te_backend/ops/moe/router.py says what these mean.
struct Router {
  int top_k;
  bool sigmoid;
  Normalize normalize;
  int groups, top_groups;
  float scale;
  bool keeps_all;
};

// te_backend/ops/adam.py says what these mean.
struct AdamPointers {
  Address parameter, grad, exp_avg, exp_avg_sq, master;
  int64_t size;
};

struct Adam {
  DType parameter, grad, exp_avg, exp_avg_sq;
  bool remainders;
  float beta1, beta2, first_rate, second_rate, step_size, second_gain, eps, l2, decay;
};

// te_backend/ops/master_adam.py says what these mean.
struct MasterPointers {
  Address master, grad, exp_avg, exp_avg_sq, weight, amax;
  int64_t size;
};

struct ShardPointers {
  Address master, amax, bytes;
  int64_t size;
};

struct ChecksumPointers {
  Address values, sum;
  int64_t size;
};

// A 64-bit sum for each segment of `count` tensors, whose `addresses` are a table on the device.
struct Fingerprint {
  Address addresses;
  int count;
  int64_t bytes;  // of each tensor
  Address sums;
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
  float magnitude;
};

struct LatentRotation {
  Address cosines, sines;  // [sequence, width], in the heads' dtype
  int width;               // or zero for no rotation
  bool inverse;
};

// The norm of each query head, or of each key head. `bias` is null for RMSNorm.
struct HeadNorm {
  Address weight, bias;
  Address weight_sums, bias_sums;  // FP32, a row for each head and 128 tokens; for backward
  float epsilon;
  bool zero_centered;
};

// The FP8 form that `accumulate_stats` compares a matrix with, if `data` is not null.
struct Fp8Reference {
  Address data, scales;
  int pitch, scales_pitch;
  Granularity granularity;
  bool e5m2, transposed;
};

void cast(DeviceStream stream, Matrix shape, Address input, OutputPointers pointers);
// Casts equal matrices as one. `table` holds their addresses, and `whole` says that all are
// aligned.
void cast_stack(DeviceStream stream, Matrix shape, Address table, bool whole,
                OutputPointers pointers);
// Of an FP8 matrix with one scale. Both are padded, and the input's padding rows are not read.
void transpose_fp8(DeviceStream stream, int rows, int cols, Address input, Address scale,
                   Address output, Address output_scale);
// With groups, there is a row of sums for each tile, and `output` is a table of addresses.
void sum_rows(DeviceStream stream, Matrix shape, Address partial_sums, Groups groups,
              Address output, bool accumulate);
// output = own + each of `count` matrices that lie `part_stride` apart at `others`, summed in FP32.
void sum_parts(DeviceStream stream, Matrix shape, Address own, Address others, int count,
               int64_t part_stride, Address output, int output_stride);
void scale_rows(DeviceStream stream, Matrix shape, Address matrix, Address factors);
// Each row's dot product in FP32, without the terms where `output` is zero.
void dot_rows(DeviceStream stream, Matrix shape, Address grad, Address output, Address dots);
void adam_step(DeviceStream stream, const std::vector<AdamPointers>& tensors, Adam adam);
// `adam.parameter` is the dtype of the weights. `clip` is one FP32 factor, or null.
void master_adam_step(DeviceStream stream, const std::vector<MasterPointers>& tensors, Adam adam,
                      float unscale, Address clip);
// Each master is rounded to the dtype of the `weights` before it is scaled.
void cast_masters(DeviceStream stream, const std::vector<ShardPointers>& shards, DType weights);
// Adds to each 64-bit `sum`.
void add_checksums(DeviceStream stream, const std::vector<ChecksumPointers>& tensors);
void take_fingerprint(DeviceStream stream, Fingerprint print);
// If a sampled segment differs, it sets the 32-bit `report` and fills the FP32 `spoilt` with NaN.
void compare_fingerprint(DeviceStream stream, Fingerprint print, int first, int stride,
                         Address report, Address spoilt, int spoilt_size);
void update_scales(DeviceStream stream, int slots, int history_length, Address recorded,
                   Address history, Address expected, float headroom, bool most_recent);
// Adds to FP64 `totals`. `moment` dates any value that is not finite.
void accumulate_stats(DeviceStream stream, Matrix shape, Address input, Groups groups,
                      Fp8Reference fp8, double moment, Address totals);

void norm_forward(DeviceStream stream, Matrix shape, Address input, Address addend, Address sum,
                  Norm norm, float epsilon, OutputPointers pointers);
void norm_rebuild(DeviceStream stream, Matrix shape, Address input, Norm norm,
                  OutputPointers pointers);
// The long blocks start at once. The short ones have half as many rows each, and start wherever an
// SM comes free.
struct RowShares {
  int long_blocks, short_blocks;
};

void norm_backward(DeviceStream stream, Matrix shape, Address grad_output, Address input,
                   Address grad_residual, Norm norm, Address grad_input, RowShares shares,
                   Address weight_sums, Address bias_sums);

// `bias` and `residual` may be null.
void bias_dropout_add(DeviceStream stream, Matrix shape, Address input, Address bias,
                      Address residual, Dropout dropout, OutputPointers pointers);

// `shape` is that of the activation's output. The weights' gradient has a row of sums for every 128
// columns.
void activation_forward(DeviceStream stream, Matrix shape, ActivationCall call,
                        OutputPointers output, OutputPointers input_copy);
void activation_backward(DeviceStream stream, Matrix shape, ActivationCall call,
                         Address grad_output, Address weight_sums, OutputPointers grad_input,
                         OutputPointers output);

// Bad counts leave every group empty, and write {1, group, count, rows left} to `report`.
void plan_groups(DeviceStream stream, Address counts, int rows, Groups groups, Address report);
void upload_addresses(DeviceStream stream, const std::vector<Address>& addresses, Address table);
// Copies one vector of `size` elements for each group into the rows of a matrix.
void stack_vectors(DeviceStream stream, DType dtype, const std::vector<Address>& vectors, int size,
                   Address stack);

// All matrices are [tokens, experts]. With `keeps_all`, the weights and their gradient are FP32.
void router_forward(DeviceStream stream, Matrix shape, Router router, Address logits, Address bias,
                    Address weights, Address chosen, Address chosen_copy);
void router_backward(DeviceStream stream, Matrix shape, Router router, Address logits,
                     Address chosen, Address grad_weights, Address grad_logits);
// Writes each FP32 row as three BF16 rows side by side, the smallest first, whose sum is exact.
void split_floats(DeviceStream stream, Address values, int rows, int cols, Address pieces);

// Fills the fields of a TokenPermutation, from [tokens, experts] booleans.
void route(DeviceStream stream, Address chosen, int tokens, int experts, int rows,
           Address token_of_row, Address row_of_choice, Address choice_of_row, Address counts);
// The same, from the int64 sizes of consecutive chunks and their new order.
void reorder_chunks(DeviceStream stream, Address sizes, Address order, int chunks, int rows,
                    Address token_of_row, Address row_of_choice, Address choice_of_row,
                    Address counts);
void spread_over_choices(DeviceStream stream, Address per_row, int rows, Address row_of_choice,
                         int64_t choices, Address per_choice);

// In both, `shape` is that of the permuted rows, and `weights`, if given, multiply them.
void permute(DeviceStream stream, Matrix shape, Address tokens, Address token_of_row,
             Address weights, OutputPointers pointers);
// The addends, each optional and like the tokens, are added in turn to the rounded sums.
void unpermute(DeviceStream stream, Matrix shape, Address rows, Address row_of_choice, int experts,
               Address weights, RowBiases biases, Address first_addend, Address second_addend,
               int token_count, Address tokens);

void add_biases(DeviceStream stream, Matrix shape, Address rows, RowBiases biases,
                OutputPointers pointers);
// With `token_of_row`, `grad` is that of the tokens. The column sums of `bias_terms` make the
// biases' gradients, and the weights' gradient has a row of sums for every 128 columns.
void biases_backward(DeviceStream stream, Matrix shape, Address grad, Address token_of_row,
                     RowBiases biases, Address weight_sums, OutputPointers grad_rows,
                     OutputPointers bias_terms);

// For Hopper alone. Rows are whole multiples of 16 bytes, and `workspace` has 128 bytes a group.
// `b` is a stack of FP8 weights, or else the first of `weights`.
void grouped_gemm(DeviceStream stream, Groups groups, GemmMatrix a, GemmMatrix b, bool blockwise,
                  const std::vector<Address>& weights, bool input_grad, Address bias,
                  GemmMatrix output, Address workspace);
// FP8 operands come transposed. `output` is the first of `outputs`.
void grouped_weight_grad(DeviceStream stream, Groups groups, GemmMatrix grad, GemmMatrix input,
                         bool blockwise, GemmMatrix output, const std::vector<Address>& outputs,
                         bool accumulate, Address workspace);

void gather_heads(DeviceStream stream, Matrix shape, std::array<Heads, 3> qkv, HeadLayout layout,
                  Rotation rotation, OutputPointers pointers);
// In both, heads are aligned and `shape` is that of the packed QKV. Backward writes its gradient,
// or that of the queries alone if the layout is not `grouped`.
void qk_norm_forward(DeviceStream stream, Matrix shape, std::array<Heads, 2> inputs,
                     HeadLayout layout, std::array<HeadNorm, 2> norms, Rotation rotation,
                     std::array<Address, 2> outputs);
void qk_norm_backward(DeviceStream stream, Matrix shape, std::array<Heads, 3> grads,
                      std::array<Heads, 2> inputs, HeadLayout layout, std::array<HeadNorm, 2> norms,
                      Rotation rotation, OutputPointers pointers);
// Each head of the result is one of each part, side by side. The second is rotated.
void join_heads(DeviceStream stream, Matrix shape, std::array<Heads, 2> parts, int batch,
                std::array<int, 2> widths, LatentRotation rotation, OutputPointers pointers);
// `shape` is that of the rotary features alone, whose halves are aligned.
void rotate_in_place(DeviceStream stream, Matrix shape, Heads part, int batch,
                     LatentRotation rotation);

void softmax_statistics(DeviceStream stream, Matrix shape, Address logits, Address labels,
                        int64_t first_class, Address statistics);
void cross_entropy_backward(DeviceStream stream, Matrix shape, Address logits, Address labels,
                            int64_t first_class, Address logsumexp, Address grad_loss,
                            OutputPointers pointers);

}  // namespace te_backend
