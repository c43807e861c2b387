// The backward pass, as one kernel for the queries' gradient and one for the keys' and values'.
//
// Both compute the scores. In return, neither adds to another block's results or transposes FP8.
#include "pipeline.cuh"

namespace te_backend::attention {
namespace {

// Takes a product of the scores' gradient with queries or keys to the other's gradient.
__device__ float grad_factor(const Fp8Attention& problem, Slot multiplied, int group) {
  return problem.scale * (1 / kScoreGradScale) * unscale_of(problem, multiplied, group) *
         unscale_of(problem, kValue, group) * unscale_of(problem, kGrad, group);
}

__device__ const Statistics* statistics_at(const Fp8Attention& problem, int head, int token) {
  return element(problem.statistics.as<Statistics>(), head, padded(problem.queries) / kPanel,
                 token / kPanel);
}

// A tile's scores, which become its weights, and the weights' gradient, which becomes the scores'.
template <int kStep>
struct ScoresAndGrads {
  float at[kStep / 2], grads[kStep / 2];
};

struct NoPart {};  // The tensor cores add straight to the gradients.

template <typename P>
struct QueryGrad : P {
  using P::kRows, P::kStep, P::kWidth;
  static constexpr int heads_each = 1;
  static constexpr bool kThreadsReadStages = false;
  struct alignas(1024) Resident {
    uint8_t q[kRows * kWidth], grad[kRows * kWidth];
  };
  struct alignas(1024) Stage {
    uint8_t k[kStep * kWidth], v[kStep * kWidth], k_columns[kStep * kWidth];
  };

  Fp8Attention problem;
  AttentionTiles tiles;
  AttentionGrads grads;
  Schedule schedule;

  __device__ void set_unscales(Work& work) const {
    work.unscale[0] = grad_factor(problem, kKey, work.group);
  }
  __device__ void load(Resident& to, const Work& work, int rows, Barrier& full) const {
    full.arrive_expecting(2 * rows * kWidth);
    load_tile<kWidth>(to.q, rows, tiles.q, work.head, problem.queries, work.row, full);
    load_tile<kWidth>(to.grad, rows, tiles.grad, work.head, problem.queries, work.row, full);
  }
  __device__ void load(Stage& to, const Work& work, int tile, int, Barrier& full) const {
    const int start = work.start + tile * kStep;
    full.arrive_expecting(sizeof to);
    load_tile<kWidth>(to.k, kStep, tiles.k, work.group, problem.keys, start, full);
    load_tile<kWidth>(to.v, kStep, tiles.v, work.group, problem.keys, start, full);
    load_tile<kWidth>(to.k_columns, kStep, tiles.k_columns, work.group, problem.keys, start, full);
  }

  struct Sums {
    using Scores = ScoresAndGrads<kStep>;
    using Part = NoPart;

    const Rows rows;
    const float factor, to_score;
    int start;
    float exponents[2], offsets[2], dq[kWidth / 2] = {};
    Rounded<kStep, true> dscores;

    __device__ Sums(const QueryGrad& pass, const Work& work)
        : rows(pass.schedule.side, work),
          factor(work.factor),
          to_score(score_grad_factor(pass.problem.e5m2_weights)),
          start(work.start) {
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int token = min(token_of(work, row), work.end - 1), place = place_of(token % kPanel);
        const Statistics* statistics = statistics_at(pass.problem, work.head, token);
        exponents[row] = statistics->exponents[place], offsets[row] = statistics->offsets[place];
      }
    }

    __device__ void multiply_scores(Scores& scores, const Resident& own, int warpgroup,
                                    const Stage& stage) {
      multiply_rows<kWidth>(scores.at, own.q + warpgroup * kPanel * kWidth, stage.k);
      if (P::kOverlaps) commit_products();
      multiply_rows<kWidth>(scores.grads, own.grad + warpgroup * kPanel * kWidth, stage.v);
    }
    __device__ void prepare(Scores&, const Stage&) {}
    __device__ void begin(const QueryGrad&, Scores& scores) {
      pin(scores.at), rows.mask(scores.at, start);
      start += kStep;
    }
    __device__ void finish(Scores& scores, const Stage&) {
      pin(scores.grads);
#pragma unroll
      for (int i = 0; i < kStep / 2; ++i) {
        const float weight = fast_exp2(fmaf(scores.at[i], factor, exponents[row_of(i)]));
        scores.grads[i] = weight * fmaf(scores.grads[i], to_score, offsets[row_of(i)]);
      }
      dscores.set(scores.grads);
    }
    __device__ void multiply(Part&, const Stage& stage, int) {
      multiply_columns(dq, dscores, stage.k_columns, true);
    }
    __device__ void add(Part&) { pin(dq); }
    __device__ void end_step(const QueryGrad&, int) {}

    __device__ void write(const QueryGrad& pass, const Work& work, int) const {
      const int width = pass.problem.qk_width;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int token = token_of(work, row);
        if (token >= work.end) continue;
        write_row(pass.grads.dq, pass.problem.dtype, pass.schedule.row_start(work, token, width),
                  width, dq, row, work.unscale[0]);
      }
    }
  };
};

// FP32 totals in global memory, private to each thread.
template <int N, int kComputing>
struct Totals {
  float4* own;

  __device__ void set(const float (&sums)[N]) const {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      __stcg(own + i / 4 * kComputing, float4{sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
    }
  }
  __device__ void add(const float (&sums)[N]) const {
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(own + i / 4 * kComputing),
                   "f"(sums[i]), "f"(sums[i + 1]), "f"(sums[i + 2]), "f"(sums[i + 3])
                   : "memory");
    }
  }
  __device__ void add_to(float (&sums)[N]) const {
#pragma unroll
    for (int i = 0; i < N / 4; ++i) {
      const float4 four = __ldcg(own + i * kComputing);
      sums[4 * i] += four.x, sums[4 * i + 1] += four.y;
      sums[4 * i + 2] += four.z, sums[4 * i + 3] += four.w;
    }
  }
};

// Its rows are keys, and it takes each tile of queries from every head of its part of the group.
template <typename P, bool kE5M2Weights>
struct KeyGrad : P {
  using P::kRows, P::kStep, P::kWidth;
  static_assert(!P::kOverlaps, "the statistics take the registers");
  static_assert(kRows == kTile, "the size of the scratch sums assumes it");
  // The tensor cores keep only about 14 bits of an FP8 sum, so long sums are cut into runs.
  static constexpr int kRun = 2048 / kStep;
  static constexpr bool kThreadsReadStages = true;  // for the statistics
  struct alignas(1024) Resident {
    uint8_t k[kRows * kWidth], v[kRows * kWidth];
  };
  struct alignas(1024) Stage {
    uint8_t q[kStep * kWidth], grad[kStep * kWidth];
    uint8_t q_columns[kStep * kWidth], grad_columns[kStep * kWidth];
    Statistics statistics[kStep / kPanel];
  };

  Fp8Attention problem;
  AttentionTiles tiles;
  AttentionGrads grads;
  Schedule schedule;
  int heads_each;

  __device__ void set_unscales(Work& work) const {
    work.unscale[0] = grad_factor(problem, kQuery, work.group);
    work.unscale[1] =
        exp2f(-weight_exponent(kE5M2Weights)) * unscale_of(problem, kGrad, work.group);
  }
  __device__ void load(Resident& to, const Work& work, int rows, Barrier& full) const {
    full.arrive_expecting(2 * rows * kWidth);
    load_tile<kWidth>(to.k, rows, tiles.k, work.group, problem.keys, work.row, full);
    load_tile<kWidth>(to.v, rows, tiles.v, work.group, problem.keys, work.row, full);
  }
  // Under a causal mask all blocks end at the last query. Starting there lets them share L2.
  __device__ static int last_start(const Work& work) {
    return work.start + (work.tiles - 1) * kStep;
  }
  __device__ void load(Stage& to, const Work& work, int tile, int which, Barrier& full) const {
    const int head = work.head * heads_each + which, queries = problem.queries;
    const int start = last_start(work) - tile * kStep;
    full.arrive_expecting(4 * sizeof to.q + sizeof to.statistics);
    load_tile<kWidth>(to.q, kStep, tiles.q, head, queries, start, full);
    load_tile<kWidth>(to.grad, kStep, tiles.grad, head, queries, start, full);
    sm90::load(to.statistics, statistics_at(problem, head, start), sizeof to.statistics, full);
    load_tile<kWidth>(to.grad_columns, kStep, tiles.grad_columns, head, queries, start, full);
    load_tile<kWidth>(to.q_columns, kStep, tiles.q_columns, head, queries, start, full);
  }
  __device__ Totals<kWidth / 2, P::kComputing> totals(int which) const {
    return {grads.sums.as<float4>() + (2 * blockIdx.x + which) * (kWidth / 8 * P::kComputing) +
            threadIdx.x};
  }

  struct Sums {
    // Shared memory is slow beside the tensor cores, so as many statistics as there are registers
    // for are read while those run. The exponents come first, and then the offsets.
    static constexpr int kColumns = kStep / 4, kAhead = 32;
    struct Scores : ScoresAndGrads<kStep> {
      float statistics[2 * kColumns];
    };
    using Part = NoPart;

    const Rows rows;
    const float factor;
    int start, heads_left;
    float dk[kWidth / 2], dv[kWidth / 2];
    Rounded<kStep, kE5M2Weights> weights;
    Rounded<kStep, true> dscores;

    __device__ Sums(const KeyGrad& pass, const Work& work)
        : rows(pass.schedule.side, work),
          factor(work.factor),
          start(last_start(work)),
          heads_left(pass.heads_each) {}

    // Each 4 of a thread's columns have their statistics side by side.
    template <int kFrom, int kTo>
    __device__ static void read(Scores& scores, const Stage& stage) {
#pragma unroll
      for (int i = kFrom; i < kTo; ++i) {
        const Statistics& panel = stage.statistics[i % kColumns / 16];
        const float* first = (i < kColumns ? panel.exponents : panel.offsets) + 2 * first_column();
        scores.statistics[i] = te_backend::load<4>(first + i % 16 / 4 * 16).at[i % 4];
      }
    }

    __device__ void multiply_scores(Scores& scores, const Resident& own, int warpgroup,
                                    const Stage& stage) {
      multiply_rows<kWidth>(scores.at, own.k + warpgroup * kPanel * kWidth, stage.q);
      multiply_rows<kWidth>(scores.grads, own.v + warpgroup * kPanel * kWidth, stage.grad);
    }
    __device__ void prepare(Scores& scores, const Stage& stage) { read<0, kAhead>(scores, stage); }
    __device__ void begin(const KeyGrad& pass, Scores& scores) {
      pin(scores.at), rows.mask(scores.at, start);
      if (--heads_left == 0) heads_left = pass.heads_each, start -= kStep;
    }
    __device__ void finish(Scores& scores, const Stage& stage) {
      read<kAhead, 2 * kColumns>(scores, stage), pin(scores.grads);
#pragma unroll
      for (int i = 0; i < kStep / 2; ++i) {
        const float* own = scores.statistics + i / 4 * 2 + i % 2;
        scores.at[i] = fast_exp2(fmaf(scores.at[i], factor, own[0]));
        scores.grads[i] =
            scores.at[i] * fmaf(scores.grads[i], score_grad_factor(kE5M2Weights), own[kColumns]);
      }
      weights.set(scores.at), dscores.set(scores.grads);
    }
    __device__ void multiply(Part&, const Stage& stage, unsigned index) {
      multiply_columns(dv, weights, stage.grad_columns, index % kRun > 0);
      multiply_columns(dk, dscores, stage.q_columns, index % kRun > 0);
    }
    __device__ void add(Part&) { pin(dk), pin(dv); }
    __device__ void end_step(const KeyGrad& pass, unsigned added) {
      if (added % kRun > 0) return;
      if (added == kRun) {
        pass.totals(0).set(dk), pass.totals(1).set(dv);
      } else {
        pass.totals(0).add(dk), pass.totals(1).add(dv);
      }
    }

    __device__ void write(const KeyGrad& pass, const Work& work, int steps) {
      if (steps > kRun) pass.totals(0).add_to(dk), pass.totals(1).add_to(dv);
      const Fp8Attention& problem = pass.problem;
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const int token = token_of(work, row);
        if (token >= work.end) continue;
        write_row(pass.grads.dk, problem.dtype,
                  pass.schedule.row_start(work, token, problem.qk_width), problem.qk_width, dk, row,
                  work.unscale[0]);
        write_row(pass.grads.dv, problem.dtype,
                  pass.schedule.row_start(work, token, problem.v_width), problem.v_width, dv, row,
                  work.unscale[1]);
      }
    }
  };
};

}  // namespace
}  // namespace te_backend::attention

void te_backend::fp8_attention_backward(DeviceStream stream, Fp8Attention problem,
                                        AttentionTiles tiles, AttentionGrads grads) {
  using namespace attention;
  const DeviceGuard guard(stream.device);
  const int parts = problem.groups * grads.parts;
  int* counters = problem.counters.as<int>();
  const Schedule of_keys{Side::of_keys(problem), problem.batch * parts, false, counters + 1};
  const Schedule of_queries{Side::of_queries(problem), problem.batch * problem.heads, true,
                            counters + 2};
  const auto run_both = [&](auto for_keys, auto for_queries) {
    dispatch(problem.e5m2_weights, [&](auto e5m2) {
      using Pass = KeyGrad<decltype(for_keys), decltype(e5m2)::value>;
      run(stream, Pass{{}, problem, tiles, grads, of_keys, problem.heads / parts});
    });
    run(stream, QueryGrad<decltype(for_queries)>{{}, problem, tiles, grads, of_queries});
  };
  if (problem.tile_width == 128) {
    run_both(Plan<128, 2, 64, false>{}, Plan<128, 2, 128, true>{});
  } else {
    run_both(Plan<64, 2, 128, false>{}, Plan<64, 3, 64, true>{});
  }
}
