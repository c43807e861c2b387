// How bytes and signals reach a peer. Calls on one stream take effect in order.
#pragma once

#include "../kernels/launch.h"
#include "peer_monitor.h"

namespace te_backend::userbuffers {

constexpr int kMostRanks = 64;

// `height` runs of `width` bytes.
struct Runs {
  size_t width, height, source_pitch, target_pitch;
};

struct Flag {
  uint32_t* word;
  int peer;  // the member at its other end
};

class Transport {
 public:
  virtual ~Transport() = default;
  virtual Allocator& allocator() = 0;

  virtual void put(Address stream, uint8_t* target, const uint8_t* source, Runs runs) = 0;
  // Puts one word in several places.
  virtual void spread(Address stream, const std::vector<Flag>& targets, const uint32_t* source) = 0;
  // Finishes what is on the default stream, and copies this rank's own memory to the host.
  virtual void read(void* target, const void* source, size_t bytes) = 0;
  // Sets the flags to `ticket` once all earlier puts can be seen.
  virtual void signal(Address stream, const std::vector<Flag>& flags, uint32_t ticket) = 0;
  // Holds back what follows until the flags equal `ticket`. With `clear`, then zeroes them.
  virtual void wait(Address stream, const std::vector<Flag>& flags, uint32_t ticket,
                    bool clear) = 0;
};

// Blocks the calling thread, and ignores streams. A long wait calls `interruption`, which may
// throw.
std::unique_ptr<Transport> host_transport(const Bootstrap& bootstrap, PeerMonitor& monitor,
                                          std::function<void()> interruption);
// Only enqueues. A thread of its own watches `monitor`.
std::unique_ptr<Transport> cuda_transport(const Bootstrap& bootstrap, PeerMonitor& monitor,
                                          int device);

// A stream that nobody else has, as those in torch's pool may.
Address new_stream(int device, bool urgent);

}  // namespace te_backend::userbuffers
