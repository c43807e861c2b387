// Gathers query, key and value heads into one matrix, rotating queries and keys on the way.
// That one pass unpacks QKV in forward, packs its gradient in backward, and is RoPE alone.
#include "tiles.cuh"

namespace te_backend {
namespace {

// The hardware's sine is accurate within [-pi, pi], so whole turns are taken off first.
__device__ __forceinline__ void sine_cosine(float angle, float& sine, float& cosine) {
  constexpr float kRounder = 0x1.8p23f, kTurnHigh = 6.2831855f, kTurnLow = -1.7484555e-7f;
  const float turns = fmaf(angle, 0.15915494f, kRounder) - kRounder;
  __sincosf(fmaf(-turns, kTurnLow, fmaf(-turns, kTurnHigh, angle)), &sine, &cosine);
}

template <typename T>
struct RotatedHeads {
  using Element = T;
  static constexpr int kOutputs = 1, kRowsInFlight = sizeof(T) == 2 ? 4 : 2, kResidentBlocks = 2;

  struct Column {
    const T* data;
    int64_t sequence_stride, batch_stride;
    int partner, angle;  // the other member of the pair, from here; the pair's place in the table
    float sign;          // of the partner's share, and zero where nothing turns
  };
  template <int N>
  struct Inputs {
    Vector<T, N> own, partner;
    Floats<N> angles;
  };

  Heads parts[3];
  HeadLayout layout;
  Rotation rotation;

  template <int N>
  __device__ Column column(unsigned col) const {
    const unsigned queries = layout.queries_per_group, groups = layout.groups;
    const unsigned slot = col / layout.width;
    unsigned part = 0, group, head = 0;
    if (layout.grouped) {
      const unsigned member = slot % (queries + 2);
      group = slot / (queries + 2);
      member < queries ? head = member : part = member - queries + 1;
    } else if (slot < groups * queries) {
      group = slot / queries;
      head = slot % queries;
    } else {
      part = slot / groups - queries + 1;
      group = slot % groups;
    }
    const Heads& from = parts[part];
    const int offset = col % layout.width, half_width = rotation.width / 2;
    Column at{from.data.as<T>() + group * from.group_stride + head * from.head_stride + offset,
              from.sequence_stride, from.batch_stride};
    if (part == 2 || offset >= rotation.width) return at;

    const bool first = rotation.interleaved ? offset % 2 == 0 : offset < half_width;
    const int distance = !rotation.interleaved ? half_width : N == 1 ? 1 : 0;
    at.partner = first ? distance : -distance;
    at.angle = first ? offset : offset - distance;
    at.sign = first == rotation.inverse ? 1 : -1;
    return at;
  }

  template <int N>
  __device__ Inputs<N> fetch(const Column& at, unsigned row) const {
    const unsigned position = layout.batch == 1 ? row : row / layout.batch;
    const unsigned sample = row - position * layout.batch;
    const T* own = at.data + position * at.sequence_stride + sample * at.batch_stride;
    const float* angles = element(rotation.angles.as<float>(), position, rotation.width, at.angle);
    return {load<N>(own), load<N>(own + at.partner), at.sign != 0 ? load<N>(angles) : Floats<N>{}};
  }

  template <int N>
  __device__ void compute(const Column& at, const Inputs<N>& in, Vector<T, N> (&results)[1]) const {
    if (at.sign == 0) return copy(results, &in.own);
    Floats<N> own = widen(in.own), partner = widen(in.partner);
    if constexpr (N > 1) {
      if (rotation.interleaved) {
#pragma unroll
        for (int i = 0; i < N; ++i) partner.at[i] = i % 2 ? -own.at[i ^ 1] : own.at[i ^ 1];
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float sine, cosine;
      sine_cosine(in.angles.at[i], sine, cosine);
      own.at[i] = fmaf(own.at[i], cosine, at.sign * partner.at[i] * sine);
    }
    results[0] = narrow<T>(own);
  }
};

}  // namespace

void gather_heads(Queue queue, Matrix shape, std::array<Heads, 3> qkv, HeadLayout layout,
                  Rotation rotation, Sink sink) {
  dispatch(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const RotatedHeads<T> producer{{qkv[0], qkv[1], qkv[2]}, layout, rotation};
    bool whole = layout.width % kLane == 0 && aligned(rotation.angles) &&
                 rotation.width % (rotation.interleaved ? kLane : 2 * kLane) == 0;
    for (const Heads& part : qkv) {
      const int64_t strides =
          part.sequence_stride | part.batch_stride | part.group_stride | part.head_stride;
      whole = whole && aligned(part.data) && strides % kLane == 0;
    }
    produce(queue, shape, producer, {Output(sink, shape.rows, shape.cols)}, whole);
  });
}

}  // namespace te_backend
