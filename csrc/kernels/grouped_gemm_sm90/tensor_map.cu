#include "../groups.cuh"
#include "tensor_map.h"

namespace te_backend::sm90 {
namespace {

decltype(&cuTensorMapEncodeTiled) driver_call() {
  static void* const address = [] {
    void* found = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &found, 12000,
                                           cudaEnableLegacyStream));
    if (!found) throw std::runtime_error("the driver cannot make tensor maps");
    return found;
  }();
  return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(address);
}

CUtensorMap encode(const GemmMatrix& matrix, uint64_t rows, uint64_t planes, unsigned box_rows,
                   bool swizzled = true) {
  // In the order of DType.
  constexpr CUtensorMapDataType kTypes[] = {
      CU_TENSOR_MAP_DATA_TYPE_FLOAT32, CU_TENSOR_MAP_DATA_TYPE_FLOAT16,
      CU_TENSOR_MAP_DATA_TYPE_BFLOAT16, CU_TENSOR_MAP_DATA_TYPE_UINT8,
      CU_TENSOR_MAP_DATA_TYPE_UINT8};
  constexpr unsigned kSizes[] = {4, 2, 2, 1, 1};
  const int type = static_cast<int>(matrix.dtype);
  const cuuint64_t cols = matrix.cols, pitch = cols * kSizes[type];
  const cuuint64_t extents[] = {cols, rows, planes};
  const cuuint64_t strides[] = {pitch, planes > 1 ? pitch : pitch * rows};
  const cuuint32_t box[] = {swizzled ? 128 / kSizes[type] : kBlock, box_rows, 1},
                   steps[] = {1, 1, 1};
  CUtensorMap map;
  const CUresult status =
      driver_call()(&map, kTypes[type], 3, matrix.data.as<void>(), extents, strides, box, steps,
                    CU_TENSOR_MAP_INTERLEAVE_NONE,
                    swizzled ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE,
                    CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("CUDA: cuTensorMapEncodeTiled returned " + std::to_string(status));
  }
  return map;
}

__global__ void describe_kernel(const __grid_constant__ CUtensorMap model,
                                const __grid_constant__ Addresses addresses, CUtensorMap* maps) {
  wait_for_earlier_kernels();
  CUtensorMap* const map = maps + threadIdx.x;
  *map = model;
  asm volatile("tensormap.replace.tile.global_address.global.b1024.b64 [%0], %1;" ::"l"(map),
               "l"(addresses.at[threadIdx.x].value)
               : "memory");
  asm volatile("fence.proxy.tensormap::generic.release.gpu;" ::: "memory");
}

}  // namespace

CUtensorMap describe(const GemmMatrix& matrix, int box_rows) {
  return encode(matrix, matrix.rows, 1, box_rows);
}

CUtensorMap describe_tiles(const GemmMatrix& matrix) {
  return encode(matrix, matrix.rows, 1, kBlock, /*swizzled=*/false);
}

CUtensorMap describe_ragged(const GemmMatrix& matrix, int box_rows) {
  return encode(matrix, box_rows, matrix.rows, box_rows);
}

void describe_each(DeviceStream stream, const CUtensorMap& model,
                   const std::vector<Address>& addresses, Address maps) {
  launch(stream, describe_kernel, 1, addresses.size(), 0, model, Addresses(addresses),
         maps.as<CUtensorMap>());
}

}  // namespace te_backend::sm90
