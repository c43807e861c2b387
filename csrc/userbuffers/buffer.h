// A buffer that every rank of a group owns one of, and has mapped all of.
#pragma once

#include <functional>
#include <stdexcept>
#include <vector>

#include "memory.h"

namespace te_backend::userbuffers {

class Mailbox;

// All that registering needs of torch.distributed or MPI.
struct Bootstrap {
  int rank;
  std::vector<int> ranks;  // as the job numbers them, for messages
  std::function<std::vector<std::string>(const std::string&)> all_gather;
  std::function<void()> barrier;
  std::shared_ptr<Mailbox> mailbox;  // only where memory is shared as files

  bool shares_files() const { return mailbox != nullptr; }
  int size() const { return ranks.size(); }
  std::string name(int member) const { return "rank " + std::to_string(ranks[member]); }

  // Each rank's result of `step`. If it throws on any rank, all throw Unavailable.
  std::vector<std::string> together(const std::function<std::string()>& step) const;
};

// Thrown on every rank of the group alike, so that all can fall back.
struct Unavailable : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Buffer {
 public:
  // Every rank makes this call, with the same size.
  Buffer(const Bootstrap& bootstrap, Allocator& allocator, size_t bytes);
  // Every rank makes this call, once no transfer is under way.
  void release();

  size_t bytes() const { return bytes_; }
  uint8_t* own() const { return of(bootstrap_.rank); }
  uint8_t* of(int member) const { return memories_.at(member).get(); }

 private:
  const Bootstrap& bootstrap_;
  size_t bytes_;
  std::vector<Memory> memories_;
};

}  // namespace te_backend::userbuffers
