// The ranks of one process group, joined by a transport. docs/overlap.md has the protocol.
//
// Peers are named by their distance around the ring: what a rank sends to `distance` ahead of it,
// the receiver awaits from `distance` behind. Where the size is a power of two, the distance is the
// XOR of two ranks' numbers; te_backend/parallel/tensor/ring.py says why.
#pragma once

#include <list>

#include "transport.h"

namespace te_backend::userbuffers {

// Each phase has its own flags.
enum class Phase { kReady, kArrived, kRestArrived, kShared };

class Group {
 public:
  // Every rank makes this call. `device` is -1 for the host. Throws Unavailable on all or none.
  Group(Bootstrap bootstrap, int device, Seconds timeout, std::function<void()> interruption);

  // Every rank makes this call. Throws Unavailable on all or none.
  Buffer& add_buffer(size_t bytes);

  void put(Address stream, const Buffer& buffer, int distance, size_t offset, Address source,
           Runs runs);
  // Puts a word into every rank's `words`, at its distance from this one.
  void spread(Address stream, Address source);
  Address words() const;

  void signal(Address stream, Phase phase, const std::vector<int>& distances, uint32_t ticket);
  void wait(Address stream, Phase phase, const std::vector<int>& distances, uint32_t ticket,
            bool clear);

 private:
  struct Control {
    uint32_t flags[4][kMostRanks], words[kMostRanks];
    uint32_t trial_signals[kMostRanks], trial_puts[kMostRanks];
  };

  void try_every_link();
  int member_at(int distance, int direction) const;
  int ahead(int distance) const { return member_at(distance, 1); }
  int behind(int distance) const { return member_at(distance, -1); }
  Control& control(int member) const { return *reinterpret_cast<Control*>(control_->of(member)); }

  Bootstrap bootstrap_;
  std::unique_ptr<PeerMonitor> monitor_;
  std::unique_ptr<Transport> transport_;
  std::list<Buffer> buffers_;
  Buffer* control_;
};

}  // namespace te_backend::userbuffers
