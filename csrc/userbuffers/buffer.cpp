#include "buffer.h"

#include "mailbox.h"

namespace te_backend::userbuffers {

std::vector<std::string> Bootstrap::together(const std::function<std::string()>& step) const {
  std::string outcome;
  try {
    outcome = "+" + step();
  } catch (const std::runtime_error& error) {
    outcome = std::string("-") + error.what();
  }
  std::vector<std::string> outcomes = all_gather(outcome);
  for (int member = 0; member < size(); ++member) {
    const bool failed = outcomes.at(member).at(0) == '-';
    outcomes[member].erase(0, 1);
    if (failed) throw Unavailable("on " + name(member) + ", " + outcomes[member]);
  }
  return outcomes;
}

Buffer::Buffer(const Bootstrap& bootstrap, Allocator& allocator, size_t bytes)
    : bootstrap_(bootstrap), bytes_(bytes) {
  Allocation own;
  const auto texts = bootstrap.together([&] {
    own = allocator.allocate(bytes);
    return own.handle.text;
  });
  const auto files = bootstrap.shares_files() ? bootstrap.mailbox->all_gather(own.handle.file)
                                              : std::vector<File>(bootstrap.size());
  try {
    bootstrap.together([&] {
      for (int member = 0; member < bootstrap.size(); ++member) {
        const Handle handle{texts[member], files[member]};
        if (bootstrap.shares_files() && !handle.file) {
          throw std::runtime_error("the memory of " + bootstrap.name(member) + " did not arrive");
        }
        const bool is_own = handle.text == own.handle.text && handle.file == own.handle.file;
        memories_.push_back(is_own ? own.memory : allocator.map(handle, bytes));
      }
      return "";
    });
  } catch (const Unavailable&) {
    memories_.clear();
    bootstrap.barrier();
    throw;
  }
}

void Buffer::release() {
  // CUDA forbids freeing memory that a peer still has mapped.
  const Memory own = memories_.at(bootstrap_.rank);
  memories_.clear();
  bootstrap_.barrier();
}

}  // namespace te_backend::userbuffers
