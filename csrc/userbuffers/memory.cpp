#include "memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <system_error>

namespace te_backend::userbuffers {
namespace {

void require(bool succeeded, const char* what) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), what);
}

struct File {
  const int descriptor;

  explicit File(int opened) : descriptor(opened) { require(opened >= 0, "opening shared memory"); }
  ~File() { close(descriptor); }
};

Memory map_file(std::shared_ptr<File> file, size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file->descriptor, 0);
  require(start != MAP_FAILED, "mapping shared memory");
  // A data loader's forked workers would keep the pages alive.
  madvise(start, bytes, MADV_DONTFORK);
  return Memory(static_cast<uint8_t*>(start), [file, bytes](uint8_t* at) { munmap(at, bytes); });
}

class HostAllocator : public Allocator {
  Allocation allocate(size_t bytes) override {
    const auto file = std::make_shared<File>(memfd_create("te-backend", MFD_CLOEXEC));
    const int descriptor = file->descriptor;
    require(fchmod(descriptor, S_IRUSR | S_IWUSR) == 0, "protecting shared memory");
    // Reserved now, since running out at a later write would be a SIGBUS.
    require(fallocate(descriptor, 0, 0, bytes) == 0, "allocating shared memory");
    return {map_file(file, bytes),
            "/proc/" + std::to_string(getpid()) + "/fd/" + std::to_string(descriptor)};
  }

  Memory map(const std::string& path, size_t bytes) override {
    return map_file(std::make_shared<File>(open(path.c_str(), O_RDWR | O_CLOEXEC)), bytes);
  }
};

}  // namespace

Allocator& host_allocator() {
  static HostAllocator allocator;
  return allocator;
}

std::string machine_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  std::error_code missing;
  return boot + std::filesystem::read_symlink("/proc/self/ns/pid", missing).string();
}

}  // namespace te_backend::userbuffers
