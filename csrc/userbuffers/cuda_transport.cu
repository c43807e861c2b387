// The transport between GPUs. Copy engines move the bytes, and the stream's own front end writes
// and awaits the flags, so neither takes an SM from a GEMM.
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <thread>

#include "cuda_memory.h"
#include "transport.h"

namespace te_backend::userbuffers {
namespace {

class Batch {
 public:
  void write(const void* word, uint32_t value) {
    auto& write = operations_.emplace_back().writeValue;
    write.operation = CU_STREAM_MEM_OP_WRITE_VALUE_32;
    write.address = reinterpret_cast<CUdeviceptr>(word);
    write.value = value;
    write.flags = CU_STREAM_WRITE_VALUE_DEFAULT;  // a system-wide fence comes first
  }

  void wait(const void* word, uint32_t value) {
    auto& wait = operations_.emplace_back().waitValue;
    wait.operation = CU_STREAM_MEM_OP_WAIT_VALUE_32;
    wait.address = reinterpret_cast<CUdeviceptr>(word);
    wait.value = value;
    wait.flags = CU_STREAM_WAIT_VALUE_EQ;
  }

  void enqueue(Address stream) {
    CALL_DRIVER(cuStreamBatchMemOp, stream.as<CUstream_st>(), operations_.size(),
                operations_.data(), 0);
  }

 private:
  std::vector<CUstreamBatchMemOpParams> operations_;
};

struct Words {
  uint32_t* at[kMostRanks];
};

__global__ void spread_kernel(const __grid_constant__ Words targets, const uint32_t* source) {
  *targets.at[threadIdx.x] = *source;
  __threadfence_system();
}

class CudaTransport : public Transport {
 public:
  CudaTransport(const Bootstrap& bootstrap, PeerMonitor& monitor, int device)
      : device_(device), allocator_(cuda_allocator(device, bootstrap.shares_files())) {
    const DeviceGuard guard(device);
    attempt(cudaHostRegister(&monitor.awaited(), PeerMonitor::kPageBytes, cudaHostRegisterMapped));
    registration_.reset(&monitor.awaited());
    attempt(cudaHostGetDevicePointer(&awaited_, &monitor.awaited(), 0));
    watchdog_ = std::thread([this, &monitor] { watch(monitor); });
  }

  ~CudaTransport() override {
    is_closing_ = true;
    watchdog_.join();
  }

  Allocator& allocator() override { return *allocator_; }

  void put(Address stream, uint8_t* target, const uint8_t* source, Runs runs) override {
    const DeviceGuard guard(device_);
    constexpr auto kKind = cudaMemcpyDeviceToDevice;
    const bool has_gaps = runs.source_pitch != runs.width || runs.target_pitch != runs.width;
    attempt(runs.height == 1 || !has_gaps
                ? cudaMemcpyAsync(target, source, runs.width * runs.height, kKind,
                                  stream.as<CUstream_st>())
                : cudaMemcpy2DAsync(target, runs.target_pitch, source, runs.source_pitch,
                                    runs.width, runs.height, kKind, stream.as<CUstream_st>()));
  }

  // A kernel, since one launch beats a copy for each peer, and no GEMM can start without the word.
  void spread(Address stream, const std::vector<Flag>& targets, const uint32_t* source) override {
    const DeviceGuard guard(device_);
    Words words{};
    for (size_t i = 0; i < targets.size(); ++i) words.at[i] = targets[i].word;
    spread_kernel<<<1, targets.size(), 0, stream.as<CUstream_st>()>>>(words, source);
    check(cudaGetLastError());
  }

  void read(void* target, const void* source, size_t bytes) override {
    const DeviceGuard guard(device_);
    attempt(cudaMemcpy(target, source, bytes, cudaMemcpyDeviceToHost));
  }

  void signal(Address stream, const std::vector<Flag>& flags, uint32_t ticket) override {
    const DeviceGuard guard(device_);
    Batch batch;
    for (const Flag& flag : flags) batch.write(flag.word, ticket);
    batch.enqueue(stream);
  }

  void wait(Address stream, const std::vector<Flag>& flags, uint32_t ticket, bool clear) override {
    const DeviceGuard guard(device_);
    Batch batch;
    batch.write(awaited_, flags.size() == 1 ? flags[0].peer + 1 : PeerMonitor::kEverybody);
    for (const Flag& flag : flags) batch.wait(flag.word, ticket);
    for (const Flag& flag : flags) {
      if (clear) batch.write(flag.word, 0);
    }
    batch.write(awaited_, PeerMonitor::kNobody);
    batch.enqueue(stream);
  }

 private:
  // A stream's wait cannot time out, and releasing it would let kernels read missing data. So the
  // stream stays blocked, and the process ends, since its main thread may be blocked on the stream.
  void watch(PeerMonitor& monitor) const {
    using namespace std::chrono_literals;
    while (!monitor.inspect()) {
      if (is_closing_) return;
      std::this_thread::sleep_for(100ms);
    }
    std::fprintf(stderr, "te-backend: PeerError: %s\n", monitor.failure().c_str());
    std::this_thread::sleep_for(3s);  // for the next call to raise it, and the traceback to appear
    _exit(1);
  }

  const int device_;
  const std::unique_ptr<Allocator> allocator_;
  std::unique_ptr<void, cudaError_t (*)(void*)> registration_{nullptr, cudaHostUnregister};
  void* awaited_;
  std::atomic<bool> is_closing_{false};
  std::thread watchdog_;
};

}  // namespace

std::unique_ptr<Transport> cuda_transport(const Bootstrap& bootstrap, PeerMonitor& monitor,
                                          int device) {
  return std::make_unique<CudaTransport>(bootstrap, monitor, device);
}

Address new_stream(int device, bool urgent) {
  const DeviceGuard guard(device);
  cudaStream_t stream;
  int lowest, highest;
  check(cudaDeviceGetStreamPriorityRange(&lowest, &highest));
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, urgent ? highest : lowest));
  return {reinterpret_cast<std::uintptr_t>(stream)};
}

}  // namespace te_backend::userbuffers
