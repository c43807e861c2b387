// Says which rank is at fault when a wait does not end. Each rank shows its state on a page of
// shared host memory, which can be read without a CUDA call.
#pragma once

#include <atomic>
#include <chrono>
#include <optional>

#include "buffer.h"

namespace te_backend::userbuffers {

struct PeerError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

using Seconds = std::chrono::duration<double>;

class PeerMonitor {
 public:
  // What `awaited` holds: kNobody, a member's number + 1, or kEverybody.
  static constexpr uint32_t kNobody = 0, kEverybody = 0xffff;
  static constexpr size_t kPageBytes = 4096;

  PeerMonitor(const Bootstrap& bootstrap, Seconds timeout);

  // At the start of this rank's page. Whoever waits, the host or the GPU, writes it.
  std::atomic<uint32_t>& awaited() const { return page(bootstrap_.rank).awaited; }

  // Call it at intervals. It fails the group once one wait has lasted for the timeout, or has
  // outlived a peer, and says whether the group has failed.
  bool inspect();
  void fail(int culprit, const std::string& message);
  void throw_if_failed() const;
  const std::string& failure() const { return failure_; }

 private:
  struct Page {
    std::atomic<uint32_t> awaited;
    std::atomic<int> pid, blamed;  // a member's number + 1, once this rank has given up
  };

  Page& page(int member) const { return *reinterpret_cast<Page*>(pages_.of(member)); }
  char process_state(int member) const;
  std::optional<int> first_peer(const std::function<bool(int)>& matches) const;
  void assign_blame(uint32_t awaited, Seconds waited);

  const Bootstrap& bootstrap_;
  const Seconds timeout_;
  Buffer pages_;
  std::chrono::steady_clock::time_point since_;
  std::string failure_;
  std::atomic<bool> failed_{false};
};

}  // namespace te_backend::userbuffers
