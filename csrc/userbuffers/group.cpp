#include "group.h"

#include <algorithm>

#include "mailbox.h"

namespace te_backend::userbuffers {

Group::Group(Bootstrap bootstrap, int device, Seconds timeout, std::function<void()> interruption)
    : bootstrap_(std::move(bootstrap)) {
  if (bootstrap_.size() > kMostRanks) {
    throw Unavailable("the group has more than " + std::to_string(kMostRanks) + " ranks");
  }
  const auto machines = bootstrap_.together(machine_identity);
  for (int member = 1; member < bootstrap_.size(); ++member) {
    if (machines[member] == machines[0]) continue;
    throw Unavailable(bootstrap_.name(0) + " and " + bootstrap_.name(member) +
                      " are on different nodes");
  }
  const auto containers = bootstrap_.together(container_identity);
  if (std::count(containers.begin(), containers.end(), containers[0]) < bootstrap_.size()) {
    bootstrap_.mailbox = std::make_shared<Mailbox>(bootstrap_);
  }
  monitor_ = std::make_unique<PeerMonitor>(bootstrap_, timeout);
  bootstrap_.together([&] {
    transport_ = device < 0 ? host_transport(bootstrap_, *monitor_, std::move(interruption))
                            : cuda_transport(bootstrap_, *monitor_, device);
    return "";
  });
  control_ = &add_buffer(sizeof(Control));
  try_every_link();
}

// Some PCIe machines map a peer's memory and then lose writes to it. Nothing here waits on a flag.
void Group::try_every_link() {
  Control &own = control(bootstrap_.rank), seen;
  bootstrap_.together([&] {
    const uint32_t* token = &own.trial_signals[0];
    for (int distance = 0; distance < bootstrap_.size(); ++distance) {
      Control& peer = control(ahead(distance));
      transport_->signal({}, {{&peer.trial_signals[distance], ahead(distance)}}, 1);
      transport_->put({}, reinterpret_cast<uint8_t*>(&peer.trial_puts[distance]),
                      reinterpret_cast<const uint8_t*>(token), {4, 1, 4, 4});
    }
    spread({}, {reinterpret_cast<std::uintptr_t>(token)});
    transport_->read(&seen, &own, sizeof seen);
    return "";
  });
  bootstrap_.together([&] {
    transport_->read(&seen, &own, sizeof seen);
    for (int distance = 1; distance < bootstrap_.size(); ++distance) {
      if (seen.trial_signals[distance] & seen.trial_puts[distance] & seen.words[distance]) continue;
      throw std::runtime_error("a trial write from " + bootstrap_.name(behind(distance)) +
                               " was lost");
    }
    return "";
  });
}

Buffer& Group::add_buffer(size_t bytes) {
  monitor_->throw_if_failed();
  return buffers_.emplace_back(bootstrap_, transport_->allocator(), bytes);
}

void Group::put(Address stream, const Buffer& buffer, int distance, size_t offset, Address source,
                Runs runs) {
  if (runs.width == 0 || runs.height == 0) return;
  if (offset + (runs.height - 1) * runs.target_pitch + runs.width > buffer.bytes()) {
    throw std::out_of_range("a put does not fit the registered buffer");
  }
  monitor_->throw_if_failed();
  transport_->put(stream, buffer.of(ahead(distance)) + offset, source.as<uint8_t>(), runs);
}

void Group::spread(Address stream, Address source) {
  std::vector<Flag> targets;
  for (int distance = 0; distance < bootstrap_.size(); ++distance) {
    targets.push_back({&control(ahead(distance)).words[distance], ahead(distance)});
  }
  transport_->spread(stream, targets, source.as<uint32_t>());
}

Address Group::words() const {
  return {reinterpret_cast<std::uintptr_t>(control(bootstrap_.rank).words)};
}

void Group::signal(Address stream, Phase phase, const std::vector<int>& distances,
                   uint32_t ticket) {
  monitor_->throw_if_failed();
  std::vector<Flag> flags;
  for (const int distance : distances) {
    const int peer = ahead(distance);
    flags.push_back({&control(peer).flags[static_cast<int>(phase)][distance], peer});
  }
  transport_->signal(stream, flags, ticket);
}

void Group::wait(Address stream, Phase phase, const std::vector<int>& distances, uint32_t ticket,
                 bool clear) {
  monitor_->throw_if_failed();
  std::vector<Flag> flags;
  for (const int distance : distances) {
    const int peer = behind(distance);
    flags.push_back({&control(bootstrap_.rank).flags[static_cast<int>(phase)][distance], peer});
  }
  transport_->wait(stream, flags, ticket, clear);
}

int Group::member_at(int distance, int direction) const {
  const int rank = bootstrap_.rank, size = bootstrap_.size();
  if (distance < 0 || distance >= size) throw std::out_of_range("no such peer");
  return size & (size - 1) ? (rank + size + direction * distance) % size : rank ^ distance;
}

}  // namespace te_backend::userbuffers
