#include "mailbox.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <algorithm>
#include <cstring>
#include <random>

namespace te_backend::userbuffers {
namespace {

constexpr size_t kWordLength = 32;

std::string random_word() {
  std::random_device source;
  std::string word;
  while (word.size() < kWordLength) word += "0123456789abcdef"[source() % 16];
  return word;
}

File new_socket() {
  return own_file(socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0),
                  "opening a socket");
}

// `call` is bind or connect.
template <typename Call>
bool at_name(Call call, const File& socket, const std::string& name) {
  sockaddr_un address{AF_UNIX};
  const size_t length = 1 + name.copy(address.sun_path + 1, sizeof address.sun_path - 1);
  return call(*socket, reinterpret_cast<const sockaddr*>(&address),
              offsetof(sockaddr_un, sun_path) + length) == 0;
}

// A secret and one descriptor.
struct Message {
  char secret[kWordLength] = {};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
  iovec text{secret, sizeof secret};
  msghdr header{nullptr, 0, &text, 1, control, CMSG_LEN(sizeof(int)), 0};

  cmsghdr* rights() { return CMSG_FIRSTHDR(&header); }
};

}  // namespace

Mailbox::Mailbox(const Bootstrap& bootstrap) : bootstrap_(bootstrap) {
  names_ = bootstrap.together([&] {
    const std::string name = "te-backend-" + random_word();
    socket_ = new_socket();
    require(at_name(bind, socket_, name), "naming a socket");
    return name;
  });
  secrets_ = bootstrap.together(random_word);
}

std::vector<File> Mailbox::all_gather(const File& own) const {
  try {
    bootstrap_.together([&] {
      for (int member = 0; member < bootstrap_.size(); ++member) {
        if (member != bootstrap_.rank) send(member, own);
      }
      return "";
    });
  } catch (const Unavailable&) {
    receive_all();  // or their memory would stay allocated
    bootstrap_.barrier();
    throw;
  }
  std::vector<File> files = receive_all();
  files[bootstrap_.rank] = own;
  return files;
}

bool Mailbox::is_closed(int member) const {
  try {
    const File probe = new_socket();
    return !at_name(connect, probe, names_[member]) && errno == ECONNREFUSED;
  } catch (const std::runtime_error&) {
    return false;
  }
}

void Mailbox::send(int member, const File& file) const {
  const File line = new_socket();
  if (!at_name(connect, line, names_[member])) {
    throw std::runtime_error(bootstrap_.name(member) +
                             " cannot be reached; ranks in containers must share their PID and IPC "
                             "namespaces, or their network");
  }
  Message message;
  secrets_[bootstrap_.rank].copy(message.secret, kWordLength);
  cmsghdr* rights = message.rights();
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  std::memcpy(CMSG_DATA(rights), file.get(), sizeof(int));
  require(sendmsg(*line, &message.header, MSG_NOSIGNAL) >= 0, "passing memory to a peer");
}

std::vector<File> Mailbox::receive_all() const {
  std::vector<File> files(bootstrap_.size());
  while (true) {
    Message message;
    if (recvmsg(*socket_, &message.header, MSG_CMSG_CLOEXEC) < 0) return files;
    cmsghdr* rights = message.rights();
    if (!rights || rights->cmsg_type != SCM_RIGHTS || rights->cmsg_len < CMSG_LEN(sizeof(int))) {
      continue;
    }
    int descriptor;
    std::memcpy(&descriptor, CMSG_DATA(rights), sizeof descriptor);
    const File file = own_file(descriptor, "receiving a peer's memory");
    const auto sender =
        std::find(secrets_.begin(), secrets_.end(), std::string(message.secret, kWordLength));
    if (sender != secrets_.end()) files[sender - secrets_.begin()] = file;
  }
}

}  // namespace te_backend::userbuffers
