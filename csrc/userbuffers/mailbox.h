// Passes file descriptors between the ranks of one node. Memory is shared that way where ranks have
// PID or IPC namespaces of their own, which CUDA's IPC handles and System V segments cannot leave.
#pragma once

#include "buffer.h"

namespace te_backend::userbuffers {

// A datagram socket for each rank. Their names are abstract, so the ranks need no folder in common
// and leave nothing behind, but must share a network namespace.
class Mailbox {
 public:
  // Every rank makes these two calls. They throw Unavailable on all or none.
  explicit Mailbox(const Bootstrap& bootstrap);
  // Every rank's file, in the group's order. One that has not arrived is null.
  std::vector<File> all_gather(const File& own) const;

  bool is_closed(int member) const;

 private:
  void send(int member, const File& file) const;
  std::vector<File> receive_all() const;

  const Bootstrap& bootstrap_;
  File socket_;
  // Anybody on the node may list the names and send to them, so a rank signs with its secret.
  std::vector<std::string> names_, secrets_;
};

}  // namespace te_backend::userbuffers
