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

// Division by a fixed number, as one multiplication. It is exact for dividends below 2^31.
struct Divisor {
  unsigned value;
  uint64_t inverse;

  Divisor(unsigned value) : value(value), inverse(UINT64_MAX / value) {}
  __device__ unsigned quotient(unsigned n) const { return __umul64hi(n + 1, inverse); }
  __device__ unsigned remainder(unsigned n) const { return n - quotient(n) * value; }
};

template <typename T>
struct RotatedHeads {
  using Element = T;
  static constexpr int kOutputs = 1, kRowsInFlight = 4, kResidentBlocks = 4;

  struct Column {
    const T* data;
    int64_t token_stride;
    int partner, angle;  // the other member of the pair, from here; the pair's place in the table
    float sign;          // of the partner's share, and zero where nothing turns
  };
  template <int N>
  struct Inputs {
    Vector<T, N> own;
    unsigned row;
  };

  Heads parts[3];
  Divisor batch, groups, queries, members, width;  // a group's members are its queries, k and v
  bool grouped;
  Rotation rotation;

  template <int N>
  __device__ Column column(unsigned col) const {
    const unsigned slot = width.quotient(col);
    unsigned part = 0, group, head = 0;
    if (grouped) {
      const unsigned member = members.remainder(slot);
      group = members.quotient(slot);
      member < queries.value ? head = member : part = member - queries.value + 1;
    } else if (slot < groups.value * queries.value) {
      group = queries.quotient(slot);
      head = queries.remainder(slot);
    } else {
      part = groups.quotient(slot) - queries.value + 1;
      group = groups.remainder(slot);
    }
    const Heads& from = parts[part];
    const int offset = width.remainder(col), half_width = rotation.width / 2;
    Column at{from.data.as<T>() + group * from.group_stride + head * from.head_stride + offset,
              from.token_stride};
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
    __builtin_assume(__isGlobal(at.data));
    return {load<N>(at.data + row * at.token_stride), row};
  }

  template <int N>
  __device__ void compute(const Column& at, const Inputs<N>& in, Vector<T, N> (&results)[1]) const {
    if (at.sign == 0) return copy(results, &in.own);
    // These come from the caches: a neighbour has fetched the partner, and all heads share angles.
    __builtin_assume(__isGlobal(at.data));
    const float* table = rotation.angles.as<float>();
    const Floats<N> angles =
        load<N>(element(table, batch.quotient(in.row), rotation.width, at.angle));
    Floats<N> own = widen(in.own);
    Floats<N> partner = widen(load<N>(at.data + in.row * at.token_stride + at.partner));
    if constexpr (N > 1) {
      if (rotation.interleaved) {
#pragma unroll
        for (int i = 0; i < N; ++i) partner.at[i] = i % 2 ? -own.at[i ^ 1] : own.at[i ^ 1];
      }
    }
#pragma unroll
    for (int i = 0; i < N; ++i) {
      float sine, cosine;
      sine_cosine(angles.at[i], sine, cosine);
      own.at[i] = fmaf(own.at[i], cosine, at.sign * partner.at[i] * sine) * rotation.magnitude;
    }
    results[0] = narrow<T>(own);
  }
};

}  // namespace

void gather_heads(DeviceStream stream, Matrix shape, std::array<Heads, 3> qkv, HeadLayout layout,
                  Rotation rotation, OutputPointers pointers) {
  dispatch(shape.dtype, [&](auto zero) {
    using T = decltype(zero);
    const RotatedHeads<T> producer{
        {qkv[0], qkv[1], qkv[2]},     layout.batch, layout.groups,  layout.queries_per_group,
        layout.queries_per_group + 2, layout.width, layout.grouped, rotation};
    bool whole = layout.width % kLane == 0 && aligned(rotation.angles) &&
                 rotation.width % (rotation.interleaved ? kLane : 2 * kLane) == 0;
    for (const Heads& part : qkv) {
      const int64_t strides = part.token_stride | part.group_stride | part.head_stride;
      whole = whole && aligned(part.data) && strides % kLane == 0;
    }
    produce(stream, shape, producer, {Output(pointers, shape.rows, shape.cols)}, whole);
  });
}

}  // namespace te_backend
