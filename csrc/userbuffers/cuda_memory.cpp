#include "cuda_memory.h"

namespace te_backend::userbuffers {
namespace {

void zero(const Memory& memory, size_t bytes) {
  attempt(cudaMemset(memory.get(), 0, bytes));
  attempt(cudaStreamSynchronize(nullptr));
}

class IpcAllocator : public Allocator {
 public:
  explicit IpcAllocator(int device) : device_(device) {}

  Allocation allocate(size_t bytes) override {
    const DeviceGuard guard(device_);
    void* start;
    // Smaller allocations share a block, all of which a peer would map.
    attempt(cudaMalloc(&start, round_up(bytes, 2 << 20)));
    const Memory memory(static_cast<uint8_t*>(start), cudaFree);
    zero(memory, bytes);
    cudaIpcMemHandle_t handle;
    attempt(cudaIpcGetMemHandle(&handle, start));
    return {memory, {std::string(handle.reserved, sizeof handle)}};
  }

  Memory map(const Handle& peers, size_t) override {
    const DeviceGuard guard(device_);
    cudaIpcMemHandle_t handle{};
    peers.text.copy(handle.reserved, sizeof handle);
    void* start;
    attempt(cudaIpcOpenMemHandle(&start, handle, cudaIpcMemLazyEnablePeerAccess));
    return Memory(static_cast<uint8_t*>(start), cudaIpcCloseMemHandle);
  }

 private:
  const int device_;
};

class FileAllocator : public Allocator {
 public:
  explicit FileAllocator(int device) {
    properties_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties_.requestedHandleTypes = kAsFile;
    properties_.location = {CU_MEM_LOCATION_TYPE_DEVICE, device};
  }

  Allocation allocate(size_t bytes) override {
    const DeviceGuard guard(properties_.location.id);
    Pages pages;
    CALL_DRIVER(cuMemCreate, &pages.handle, rounded(bytes), &properties_, 0);
    const Memory memory = place(pages, rounded(bytes));
    zero(memory, bytes);
    int descriptor;
    CALL_DRIVER(cuMemExportToShareableHandle, &descriptor, pages.handle, kAsFile, 0);
    return {memory, {"", own_file(descriptor, "exporting GPU memory")}};
  }

  Memory map(const Handle& handle, size_t bytes) override {
    const DeviceGuard guard(properties_.location.id);
    Pages pages;
    void* const descriptor = reinterpret_cast<void*>(static_cast<intptr_t>(*handle.file));
    CALL_DRIVER(cuMemImportFromShareableHandle, &pages.handle, descriptor, kAsFile);
    return place(pages, rounded(bytes));
  }

 private:
  static constexpr auto kAsFile = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;

  // They outlive this handle for as long as they are mapped.
  struct Pages {
    CUmemGenericAllocationHandle handle = 0;

    ~Pages() {
      if (handle) TRY_DRIVER(cuMemRelease, handle);
    }
  };

  size_t rounded(size_t bytes) const {
    size_t page;
    CALL_DRIVER(cuMemGetAllocationGranularity, &page, &properties_,
                CU_MEM_ALLOC_GRANULARITY_RECOMMENDED);
    return round_up(bytes, page);
  }

  Memory place(const Pages& pages, size_t bytes) const {
    CUdeviceptr start;
    CALL_DRIVER(cuMemAddressReserve, &start, bytes, 0, 0, 0);
    const Memory memory(reinterpret_cast<uint8_t*>(start), [start, bytes](uint8_t*) {
      cudaDeviceSynchronize();  // as cudaFree does: earlier kernels may still read it
      TRY_DRIVER(cuMemUnmap, start, bytes);
      TRY_DRIVER(cuMemAddressFree, start, bytes);
    });
    CALL_DRIVER(cuMemMap, start, bytes, 0, pages.handle, 0);
    const CUmemAccessDesc access{properties_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CALL_DRIVER(cuMemSetAccess, start, bytes, &access, 1);
    return memory;
  }

  CUmemAllocationProp properties_{};
};

}  // namespace

std::unique_ptr<Allocator> cuda_allocator(int device, bool as_files) {
  if (as_files) return std::make_unique<FileAllocator>(device);
  return std::make_unique<IpcAllocator>(device);
}

void* driver_function(const char* name) {
  void* found = nullptr;
  attempt(cudaGetDriverEntryPointByVersion(name, &found, 12000, cudaEnableLegacyStream));
  if (!found) throw std::runtime_error(std::string("the driver has no ") + name);
  return found;
}

}  // namespace te_backend::userbuffers
