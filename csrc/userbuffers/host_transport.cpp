// The transport for CPU tensors: memcpy into shared memory, and flags that a futex waits on.
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>

#include "transport.h"

namespace te_backend::userbuffers {
namespace {

class HostTransport : public Transport {
 public:
  HostTransport(const Bootstrap& bootstrap, PeerMonitor& monitor,
                std::function<void()> interruption)
      : bootstrap_(bootstrap), monitor_(monitor), interruption_(std::move(interruption)) {}

  Allocator& allocator() override { return host_allocator(bootstrap_.shares_files()); }

  void put(Address, uint8_t* target, const uint8_t* source, Runs runs) override {
    for (size_t row = 0; row < runs.height; ++row) {
      std::memcpy(target + row * runs.target_pitch, source + row * runs.source_pitch, runs.width);
    }
  }

  void spread(Address, const std::vector<Flag>& targets, const uint32_t* source) override {
    for (const Flag& target : targets) *target.word = *source;
  }

  void read(void* target, const void* source, size_t bytes) override {
    std::memcpy(target, source, bytes);
  }

  void signal(Address, const std::vector<Flag>& flags, uint32_t ticket) override {
    for (const Flag& flag : flags) {
      __atomic_store_n(flag.word, ticket, __ATOMIC_RELEASE);
      syscall(SYS_futex, flag.word, FUTEX_WAKE, 1, nullptr, nullptr, 0);
    }
  }

  // Always clears, which costs nothing here, and lets a wrong ticket be told from an old one.
  void wait(Address, const std::vector<Flag>& flags, uint32_t ticket, bool) override {
    for (const Flag& flag : flags) {
      monitor_.awaited() = flag.peer + 1;
      if (await_any_ticket(flag.word) != ticket) {
        monitor_.fail(-1, bootstrap_.name(flag.peer) + " and " + bootstrap_.name(bootstrap_.rank) +
                              " are in different exchanges; they must run the same layers on the "
                              "same number of tokens");
        monitor_.throw_if_failed();
      }
    }
    monitor_.awaited() = PeerMonitor::kNobody;
  }

 private:
  uint32_t await_any_ticket(uint32_t* word) {
    const timespec interval{0, 50'000'000};
    while (true) {
      if (const uint32_t found = __atomic_exchange_n(word, 0, __ATOMIC_ACQUIRE)) return found;
      if (syscall(SYS_futex, word, FUTEX_WAIT, 0, &interval, nullptr, 0) == 0 || errno == EAGAIN) {
        continue;
      }
      if (monitor_.inspect()) monitor_.throw_if_failed();
      interruption_();
    }
  }

  const Bootstrap& bootstrap_;
  PeerMonitor& monitor_;
  const std::function<void()> interruption_;
};

}  // namespace

std::unique_ptr<Transport> host_transport(const Bootstrap& bootstrap, PeerMonitor& monitor,
                                          std::function<void()> interruption) {
  return std::make_unique<HostTransport>(bootstrap, monitor, std::move(interruption));
}

}  // namespace te_backend::userbuffers
