#include "memory.h"

#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/stat.h>
#include <unistd.h>

#include <fstream>
#include <system_error>

namespace te_backend::userbuffers {
namespace {

const std::string kHandlePrefix = "shm:";

// Empty if there is no such link. std::filesystem needs a newer libstdc++ than RHEL 8 has.
std::string link_target(const char* path) {
  char target[64];
  const ssize_t length = readlink(path, target, sizeof target);
  return std::string(target, length > 0 ? length : 0);
}

Memory attach(int segment, size_t bytes) {
  void* start = shmat(segment, nullptr, 0);
  require(start != reinterpret_cast<void*>(-1), "mapping shared memory");
  // A data loader's forked workers would keep the pages alive.
  madvise(start, bytes, MADV_DONTFORK);
  return Memory(static_cast<uint8_t*>(start), shmdt);
}

struct Segment {
  const int id;

  explicit Segment(size_t bytes) : id(shmget(IPC_PRIVATE, bytes, S_IRUSR | S_IWUSR)) {
    require(id >= 0, "allocating shared memory");
  }
  // Linux frees it at the last detach, and until then lets other processes attach.
  ~Segment() { shmctl(id, IPC_RMID, nullptr); }
};

class SegmentAllocator : public Allocator {
  Allocation allocate(size_t bytes) override {
    const Segment segment(bytes);
    return {attach(segment.id, bytes), {kHandlePrefix + std::to_string(segment.id)}};
  }

  Memory map(const Handle& handle, size_t bytes) override {
    return attach(std::stoi(handle.text.substr(kHandlePrefix.size())), bytes);
  }
};

class FileAllocator : public Allocator {
  Allocation allocate(size_t bytes) override {
    const Handle handle{"", own_file(memfd_create("te-backend", MFD_CLOEXEC), "sharing memory")};
    require(ftruncate(*handle.file, bytes) == 0, "allocating shared memory");
    return {map(handle, bytes), handle};
  }

  Memory map(const Handle& handle, size_t bytes) override {
    void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, *handle.file, 0);
    require(start != MAP_FAILED, "mapping shared memory");
    madvise(start, bytes, MADV_DONTFORK);
    return Memory(static_cast<uint8_t*>(start), [bytes](uint8_t* at) { munmap(at, bytes); });
  }
};

}  // namespace

void require(bool succeeded, const char* what) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), what);
}

File own_file(int descriptor, const char* what) {
  require(descriptor >= 0, what);
  return File(new int(descriptor), [](const int* file) {
    close(*file);
    delete file;
  });
}

Allocator& host_allocator(bool as_files) {
  static SegmentAllocator segments;
  static FileAllocator files;
  return as_files ? static_cast<Allocator&>(files) : segments;
}

std::string machine_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  return "boot:" + boot;
}

std::string container_identity() {
  return link_target("/proc/self/ns/pid") + link_target("/proc/self/ns/ipc");
}

}  // namespace te_backend::userbuffers
