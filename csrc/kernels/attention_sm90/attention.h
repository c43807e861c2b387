// FP8 attention on Hopper. Tensors are [tokens, batch, heads, width], and 16-byte aligned.
//
// The heads that share a key head are a group. Each group of each tensor has one scale, which
// follows from the largest norm of its rows. `tiles.cuh` describes the FP8 copies.
#pragma once

#include <vector>

#include "../launch.h"

namespace te_backend {

struct AttentionInput {
  Address values;
  int64_t token_stride, batch_stride, head_stride;
  int tokens, heads, width;
  Address ranges;         // as below, or null; a token with an empty range is padding
  Address norms;          // FP32 [batch, groups]
  Address rows, columns;  // the two FP8 copies, each of which may be null
};

struct Fp8Attention {
  DType dtype;
  int batch, queries, keys, heads, groups, qk_width, v_width;
  int tile_width;  // 64 or 128: both widths are padded to it
  float scale;
  // Query i sees the keys from i - before to i + after. Or else each token has a pair of int32:
  // the first token that it meets on the other side, and the one after the last. Neither decreases.
  int before, after;
  Address query_ranges, key_ranges;
  Address norms;     // FP32 [4, batch, groups]: of queries, keys, values and the output's gradient
  Address counters;  // an int32 zero for each of the three passes
  Address output;    // contiguous
  Address lse;       // FP32 [batch, heads, queries]
  Address statistics;  // for backward: two FP32 for each padded query of each head
  bool e5m2_weights;   // for the values' gradient
};

struct AttentionTiles {
  Address q, q_columns, k, k_columns, v, v_columns, grad, grad_columns;
};

// All are contiguous. Each group's key and value gradients come in `parts`, as so many heads.
struct AttentionGrads {
  Address dq, dk, dv;
  int parts;
  Address sums;  // FP32 scratch: [blocks, 128, 2 * tile_width]
};

// Both take up to four inputs. The first raises their norms.
void measure_heads(DeviceStream stream, Fp8Attention problem, std::vector<AttentionInput> inputs);
// If the problem has `statistics`, this writes them, and the first input is the output's gradient.
void cast_heads(DeviceStream stream, Fp8Attention problem, std::vector<AttentionInput> inputs);

void fp8_attention_forward(DeviceStream stream, Fp8Attention problem, AttentionTiles tiles);
void fp8_attention_backward(DeviceStream stream, Fp8Attention problem, AttentionTiles tiles,
                            AttentionGrads grads);

}  // namespace te_backend
