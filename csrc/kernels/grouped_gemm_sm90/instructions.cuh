// Hopper's asynchronous instructions: barriers, the copy engine (TMA) and the tensor cores (wgmma).
#pragma once

#include <cuda.h>

#include "../launch.h"

namespace te_backend::sm90 {

__device__ __forceinline__ unsigned shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

__device__ __forceinline__ unsigned rank_in_cluster() {
  unsigned rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ __forceinline__ void sync_cluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

class Barrier {
 public:
  __device__ void reset(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals));
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  __device__ void arrive_expecting(unsigned bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }
  // Arrives at this barrier's twin in one block of the cluster.
  __device__ void arrive_in(unsigned rank) {
    asm volatile(
        "{ .reg .b32 twin; mapa.shared::cluster.u32 twin, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [twin]; }" ::"r"(address()),
        "r"(rank)
        : "memory");
  }
  // Writes 16 bytes to the twin of `place` in one block of the cluster, and with them arrives at
  // this barrier's twin.
  __device__ void send_to(unsigned rank, void* place, int4 value) {
    asm volatile(
        "{ .reg .b32 twin, to; mapa.shared::cluster.u32 twin, %0, %1;"
        "mapa.shared::cluster.u32 to, %2, %1;"
        "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [twin], 16;"
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
        " [to], {%3, %4, %5, %6}, [twin]; }" ::"r"(address()),
        "r"(rank), "r"(shared_address(place)), "r"(value.x), "r"(value.y), "r"(value.z),
        "r"(value.w)
        : "memory");
  }
  __device__ void wait(unsigned parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
        "@!done bra again; }" ::"r"(address()),
        "r"(parity)
        : "memory");
  }
  __device__ unsigned address() const { return shared_address(&state_); }

 private:
  uint64_t state_;
};

// Every tensor map here has three dimensions. What lies outside one reads as zero, and is not
// written.
struct Box {
  const CUtensorMap* map;
  int x, y, z = 0;
};

// Comes before a thread's first use of a map that a kernel wrote.
__device__ __forceinline__ void acquire(const CUtensorMap* map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.gpu [%0], 128;" ::"l"(map) : "memory");
}

#define BOX(box) "l"(box.map), "r"(box.x), "r"(box.y), "r"(box.z)

// With `for_both`, the box lands in both blocks of the cluster, and counts at both barriers.
__device__ __forceinline__ void load(void* to, Box box, Barrier& barrier, bool for_both) {
  if (for_both) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        ".multicast::cluster [%4], [%0, {%1, %2, %3}], [%5], %6;" ::BOX(box),
        "r"(shared_address(to)), "r"(barrier.address()), "h"(uint16_t{0b11})
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%4], [%0, {%1, %2, %3}], [%5];" ::BOX(box),
        "r"(shared_address(to)), "r"(barrier.address())
        : "memory");
  }
}

__device__ __forceinline__ void load(void* to, const void* from, unsigned bytes, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(to)),
      "l"(from), "r"(bytes), "r"(barrier.address())
      : "memory");
}

// Brings the box as far as L2.
__device__ __forceinline__ void prefetch(Box box) {
  asm volatile("cp.async.bulk.prefetch.tensor.3d.L2.global [%0, {%1, %2, %3}];" ::BOX(box)
               : "memory");
}

__device__ __forceinline__ void store(Box box, const void* from, bool accumulate) {
  if (accumulate) {
    asm volatile(
        "cp.reduce.async.bulk.tensor.3d.global.shared::cta.add.bulk_group"
        " [%0, {%1, %2, %3}], [%4];" ::BOX(box),
        "r"(shared_address(from))
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::BOX(
            box),
        "r"(shared_address(from))
        : "memory");
  }
}

#undef BOX

// A thread's own copy of 16 bytes to shared memory. Unless `reads`, it writes zeros.
__device__ __forceinline__ void start_copy(uint8_t* to, const uint8_t* from, bool reads) {
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
               "l"(from), "r"(reads ? 16 : 0)
               : "memory");
}
__device__ __forceinline__ void start_copy(float* to, const float* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(shared_address(to)), "l"(from)
               : "memory");
}
__device__ __forceinline__ void wait_for_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
}

__device__ __forceinline__ void show_writes_to_copy_engine() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}
__device__ __forceinline__ void commit_stores() {
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}
template <int kPending>
__device__ __forceinline__ void wait_until_stores_are_read() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}
__device__ __forceinline__ void wait_until_stores_are_done() {
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

// A wgmma operand in shared memory: lines of 128 bytes, swizzled in groups of 8. A line runs along
// the sum, or in a transposed operand across it; there, boxes of 64 lines lie side by side.
template <bool kTransposed>
struct Operand {
  uint64_t descriptor;

  __device__ explicit Operand(const void* start)
      : descriptor(shared_address(start) % (1 << 18) / 16 |
                   uint64_t{kTransposed ? 64 * 128 / 16 : 1} << 16 | uint64_t{8 * 128 / 16} << 32 |
                   uint64_t{1} << 62) {}
  __device__ Operand plus(unsigned bytes) const {
    Operand moved = *this;  // the address lies in the low word, and never carries
    moved.descriptor = (descriptor >> 32 << 32) | (unsigned(descriptor) + bytes / 16);
    return moved;
  }
  // One instruction takes a quarter of the sum that a stage holds.
  __device__ uint64_t quarter(int index) const {
    return plus(index * (kTransposed ? 16 * 128 : 32)).descriptor;
  }
};

#define TEN(t) \
  "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define SIXTY TEN() TEN(1) TEN(2) TEN(3) TEN(4) TEN(5)
#define FOUR(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SIXTEEN(i) FOUR(i), FOUR(i + 4), FOUR(i + 8), FOUR(i + 12)
#define SIXTY_FOUR(i) SIXTEEN(i), SIXTEEN(i + 16), SIXTEEN(i + 32), SIXTEEN(i + 48)

// 64 x 128 of FP8, 32 deep. The second operand is E4M3.
template <DType kFirst>
__device__ __forceinline__ void multiply(float (&sums)[64], uint64_t a, uint64_t b, bool add) {
#define MULTIPLY(first)                                                    \
  asm volatile(                                                            \
      "{ .reg .pred add; setp.ne.b32 add, %66, 0;"                         \
      "wgmma.mma_async.sync.aligned.m64n128k32.f32." first ".e4m3 {" SIXTY \
      "%60,%61,%62,%63}, %64, %65, add, 1, 1; }"                           \
      : SIXTY_FOUR(0)                                                      \
      : "l"(a), "l"(b), "r"(int{add}))
  if constexpr (kFirst == DType::kE4M3) {
    MULTIPLY("e4m3");
  } else {
    MULTIPLY("e5m2");
  }
#undef MULTIPLY
}

// 64 x 256 of BF16 or FP16, 16 deep.
template <DType kBoth, bool kTransposedA, bool kTransposedB>
__device__ __forceinline__ void multiply_add(float (&sums)[128], uint64_t a, uint64_t b) {
#define MULTIPLY(both) \
  asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32." both "." both " {" SIXTY TEN(6)   \
                   TEN(7) TEN(8) TEN(9) TEN(10) TEN(11) "%120,%121,%122,%123,%124,%125,%126,"   \
                                                        "%127}, %128, %129, 1, 1, 1, %130, %131;" \
               : SIXTY_FOUR(0), SIXTY_FOUR(64)                                                  \
               : "l"(a), "l"(b), "n"(int{kTransposedA}), "n"(int{kTransposedB}))
  if constexpr (kBoth == DType::kBFloat16) {
    MULTIPLY("bf16");
  } else {
    MULTIPLY("f16");
  }
#undef MULTIPLY
}

#undef TEN
#undef SIXTY
#undef FOUR
#undef SIXTEEN
#undef SIXTY_FOUR

// Keeps the compiler from moving its own uses of the registers across the instructions beside this.
template <int N>
__device__ __forceinline__ void pin(float (&sums)[N]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}
__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}
template <int kPending>
__device__ __forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

}  // namespace te_backend::sm90
