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

// Anonymous files. They have no name in any file system, so the kernel frees them with the last
// process, and only this user can reach them, through the owner's descriptor.
Allocator& host_allocator();

// Equal in processes that can reach each other's memory: one running kernel, one set of pids.
std::string machine_identity();

}  // namespace te_backend::userbuffers
