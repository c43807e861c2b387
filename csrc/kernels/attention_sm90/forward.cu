// The forward pass: a softmax over tiles of keys, with both products in FP8.
#include "pipeline.cuh"

namespace te_backend::attention {
namespace {

// The softmax is in base 2. Each tile's weights are relative to that tile's own largest, so that
// E4M3's range also serves the tiles that get little attention.
constexpr float kExponent = 8;  // of a tile's largest weight
constexpr float kDepth = 40;    // FP32 has room for a reference so far below the row's top
constexpr float kNone = -1e30f;

template <typename P>
struct Forward : P {
  using P::kRows, P::kStep, P::kWidth;
  static_assert(kStep == kTile, "the reference scales the weights of so many keys together");
  static constexpr int heads_each = 1;
  static constexpr bool kThreadsReadStages = false;
  struct alignas(1024) Resident {
    uint8_t q[kRows * kWidth];
  };
  struct alignas(1024) Stage {
    uint8_t k[kStep * kWidth], v_columns[kStep * kWidth];
  };

  Fp8Attention problem;
  AttentionTiles tiles;
  Schedule schedule;

  __device__ void set_unscales(Work& work) const {
    work.unscale[0] = unscale_of(problem, kValue, work.group);
  }
  __device__ void load(Resident& to, const Work& work, int rows, Barrier& full) const {
    full.arrive_expecting(rows * kWidth);
    load_tile<kWidth>(to.q, rows, tiles.q, work.head, problem.queries, work.row, full);
  }
  __device__ void load(Stage& to, const Work& work, int tile, int, Barrier& full) const {
    const int start = work.start + tile * kStep;
    full.arrive_expecting(sizeof to);
    load_tile<kWidth>(to.k, kStep, tiles.k, work.group, problem.keys, start, full);
    load_tile<kWidth>(to.v_columns, kStep, tiles.v_columns, work.group, problem.keys, start, full);
  }

  struct Sums {
    struct Scores {
      float at[kStep / 2], rescale[2];
    };
    // The tensor cores keep only about 14 bits of an FP8 sum, so each tile's is added in FP32.
    struct Part {
      float at[kWidth / 2];
    };

    const Rows rows;
    const float factor;
    int start;
    float top[2] = {kNone, kNone}, reference[2] = {kNone, kNone}, total[2] = {};
    float output[kWidth / 2] = {};
    float rescale[2];  // takes `output` to the reference of `weights`
    Rounded<kStep, false> weights;

    __device__ Sums(const Forward& pass, const Work& work)
        : rows(pass.schedule.side, work), factor(work.factor), start(work.start) {}

    __device__ void multiply_scores(Scores& scores, const Resident& own, int warpgroup,
                                    const Stage& stage) {
      multiply_rows<kWidth>(scores.at, own.q + warpgroup * kPanel * kWidth, stage.k);
      if (P::kOverlaps) commit_products();
    }
    __device__ void prepare(Scores&, const Stage&) {}
    __device__ void begin(const Forward&, Scores& scores) {
      pin(scores.at), rows.mask(scores.at, start);
      start += kStep;
      float most[2][4];  // Several chains for each row hide their latency.
#pragma unroll
      for (int i = 0; i < kStep / 2; ++i) {
        float& own = most[row_of(i)][i % 2 + i / 4 % 2 * 2];
        own = i < 8 ? scores.at[i] : fmaxf(own, scores.at[i]);
      }
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float* own = most[row];
        const float largest =
            amax_across<4>(fmaxf(fmaxf(own[0], own[1]), fmaxf(own[2], own[3]))) * factor;
        top[row] = fmaxf(top[row], largest);
        const float next = fmaxf(largest, top[row] - kDepth);
        scores.rescale[row] = fast_exp2(reference[row] - next);
        reference[row] = next;
      }
      pin(scores.at), pin(scores.rescale);
    }
    __device__ void finish(Scores& scores, const Stage&) {
      float sums[2][2];
#pragma unroll
      for (int i = 0; i < kStep / 2; ++i) {
        scores.at[i] = fast_exp2(fmaf(scores.at[i], factor, kExponent - reference[row_of(i)]));
        float& own = sums[row_of(i)][i % 2];
        own = i < 4 ? scores.at[i] : own + scores.at[i];
      }
      weights.set(scores.at);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        rescale[row] = scores.rescale[row];
        total[row] = fmaf(total[row], rescale[row], sums[row][0] + sums[row][1]);
      }
    }
    __device__ void multiply(Part& part, const Stage& stage, int) {
      multiply_columns(part.at, weights, stage.v_columns, false);
    }
    __device__ void add(Part& part) {
      pin(part.at);
#pragma unroll
      for (int i = 0; i < kWidth / 2; ++i)
        output[i] = fmaf(output[i], rescale[row_of(i)], part.at[i]);
    }
    __device__ void end_step(const Forward&, int) {}

    __device__ void write(const Forward& pass, const Work& work, int) const {
      const Fp8Attention& problem = pass.problem;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float sum = sum_across<4>(total[row]);
        const int token = token_of(work, row);
        if (token >= work.end) continue;
        write_row(problem.output, problem.dtype,
                  pass.schedule.row_start(work, token, problem.v_width), problem.v_width, output,
                  row, sum == 0 ? 0 : __fdividef(work.unscale[0], sum));
        if (first_column() == 0) {
          *element(problem.lse.as<float>(), work.head, problem.queries, token) =
              (reference[row] + (__log2f(sum) - kExponent)) * (1 / kLog2E);
        }
      }
    }
  };
};

}  // namespace
}  // namespace te_backend::attention

void te_backend::fp8_attention_forward(DeviceStream stream, Fp8Attention problem,
                                       AttentionTiles tiles) {
  using namespace attention;
  const DeviceGuard guard(stream.device);
  const Schedule schedule{Side::of_queries(problem), problem.batch * problem.heads, true,
                          problem.counters.as<int>()};
  if (problem.tile_width == 128) {
    run(stream, Forward<Plan<128, 2, 128, true>>{{}, problem, tiles, schedule});
  } else {
    run(stream, Forward<Plan<64, 3, 128, false>>{{}, problem, tiles, schedule});
  }
}
