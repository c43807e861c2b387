// Memory that the ranks of one machine share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace te_backend::userbuffers {

// One rank's allocation as this process sees it. Destroying it frees or unmaps it.
using Memory = std::shared_ptr<uint8_t>;

struct Allocation {
  Memory memory;       // zeroed
  std::string handle;  // what a peer needs to map it
};

class Allocator {
 public:
  virtual ~Allocator() = default;
  virtual Allocation allocate(size_t bytes) = 0;
  virtual Memory map(const std::string& handle, size_t bytes) = 0;
};

// System V segments, which only this user can reach, and which the kernel frees with their last
// process. Unlike a descriptor in /proc, they can be opened from another rootless container.
Allocator& host_allocator();

// Equal in processes that can reach each other's memory. They share a running kernel, an IPC
// namespace, and the PID namespace that CUDA's IPC handles cannot leave.
std::string machine_identity();

}  // namespace te_backend::userbuffers
