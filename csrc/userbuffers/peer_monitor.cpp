#include "peer_monitor.h"

#include <signal.h>
#include <unistd.h>

#include <cmath>
#include <fstream>

#include "mailbox.h"

namespace te_backend::userbuffers {
namespace {

// Set in `awaited` by an inspection, and cleared by any progress.
constexpr uint32_t kInspected = 1u << 31;
// A peer may finish its last exchange and exit just before this rank sees the signal.
constexpr Seconds kAfterExit{2};

}  // namespace

PeerMonitor::PeerMonitor(const Bootstrap& bootstrap, Seconds timeout)
    : bootstrap_(bootstrap),
      timeout_(timeout),
      pages_(bootstrap, host_allocator(bootstrap.shares_files()), kPageBytes) {
  page(bootstrap.rank).pid = getpid();
  bootstrap.barrier();
}

bool PeerMonitor::inspect() {
  if (failed_) return true;
  const auto now = std::chrono::steady_clock::now();
  uint32_t state = awaited();
  if (state & kInspected) {
    assign_blame(state & ~kInspected, now - since_);
  } else if (state != kNobody) {
    awaited().compare_exchange_strong(state, state | kInspected);
    since_ = now;
  }
  return failed_;
}

void PeerMonitor::assign_blame(uint32_t awaited, Seconds waited) {
  if (waited < std::min(kAfterExit, timeout_)) return;
  const auto is_awaited = [&](int member) {
    return awaited == kEverybody || awaited == member + 1u;
  };
  const auto is_idle = [&](int member) { return page(member).awaited == kNobody; };
  const auto has_exited = [&](int member) { return process_state(member) == 'Z'; };
  const auto blame = [&](int culprit) {
    const std::string victim = bootstrap_.name(bootstrap_.rank);
    if (culprit == bootstrap_.rank)
      return fail(culprit, victim + " stalled, and its peers gave up");
    fail(culprit, bootstrap_.name(culprit) +
                      (has_exited(culprit)
                           ? " has exited, and " + victim + " still needs its data"
                           : " has stalled, and " + victim + " has waited " +
                                 std::to_string(std::lround(waited.count())) + " s for its data"));
  };

  // A rank that gave up and then exited is not the cause.
  const auto exited = first_peer(has_exited);
  if (const auto witness = first_peer([&](int member) { return page(member).blamed != 0; })) {
    return blame(page(*witness).blamed - 1);
  }
  if (exited && (is_awaited(*exited) || waited >= timeout_)) return blame(*exited);
  if (waited < timeout_) return;

  // Ranks move in lockstep, so by now all the healthy ones are waiting too.
  auto culprit = first_peer([&](int member) { return process_state(member) == 'T'; });
  if (!culprit) culprit = first_peer([&](int m) { return is_awaited(m) && is_idle(m); });
  if (!culprit) culprit = first_peer(is_idle);
  if (culprit) return blame(*culprit);
  std::string everybody;
  for (int member = 0; member < bootstrap_.size(); ++member) {
    everybody += (member ? ", " : "") + bootstrap_.name(member);
  }
  fail(-1, everybody +
               " are waiting in different exchanges; they must run the same layers on the "
               "same number of tokens");
}

void PeerMonitor::fail(int culprit, const std::string& message) {
  page(bootstrap_.rank).blamed = culprit + 1;
  failure_ = message;
  failed_ = true;
}

void PeerMonitor::throw_if_failed() const {
  if (failed_) throw PeerError(failure_);
}

// As `ps` shows it: T is stopped. Z stands for a process that is gone, too.
char PeerMonitor::process_state(int member) const {
  // A process number means nothing in another PID namespace.
  if (bootstrap_.shares_files()) return bootstrap_.mailbox->is_closed(member) ? 'Z' : '?';
  const int pid = page(member).pid;
  std::string line;
  std::getline(std::ifstream("/proc/" + std::to_string(pid) + "/stat"), line);
  const size_t end_of_name = line.rfind(") ");
  if (end_of_name != line.npos) return line[end_of_name + 2];
  // Mounted with `hidepid`, /proc does not show a process in another rootless container.
  return kill(pid, 0) != 0 && errno == ESRCH ? 'Z' : '?';
}

std::optional<int> PeerMonitor::first_peer(const std::function<bool(int)>& matches) const {
  for (int member = 0; member < bootstrap_.size(); ++member) {
    if (member != bootstrap_.rank && matches(member)) return member;
  }
  return std::nullopt;
}

}  // namespace te_backend::userbuffers
