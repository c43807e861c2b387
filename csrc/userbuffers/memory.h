// Memory that the ranks of one machine share.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace te_backend::userbuffers {

// One rank's allocation as this process sees it. Destroying it frees or unmaps it.
using Memory = std::shared_ptr<uint8_t>;

// A descriptor, which is closed with its last copy.
using File = std::shared_ptr<const int>;

// Both throw with `errno`: the first unless `succeeded`, and the second if `descriptor` is -1.
void require(bool succeeded, const char* what);
File own_file(int descriptor, const char* what);

// What a peer needs to map an allocation: one or the other.
struct Handle {
  std::string text;
  File file;
};

struct Allocation {
  Memory memory;  // zeroed
  Handle handle;
};

class Allocator {
 public:
  virtual ~Allocator() = default;
  virtual Allocation allocate(size_t bytes) = 0;
  virtual Memory map(const Handle& handle, size_t bytes) = 0;
};

// System V segments, or with `as_files` anonymous files. Only this user can reach them, and the
// kernel frees them with their last process.
Allocator& host_allocator(bool as_files);

// Equal in processes that share a running kernel.
std::string machine_identity();
// Equal in those of them that can use each other's System V segments and CUDA IPC handles.
std::string container_identity();

}  // namespace te_backend::userbuffers
