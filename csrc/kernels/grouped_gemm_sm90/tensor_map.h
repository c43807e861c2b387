// Describes matrices to the copy engine. A box is 128 bytes wide, and swizzled in shared memory.
#pragma once

#include <cuda.h>

#include "../api.h"

namespace te_backend::sm90 {

// Indexed by (column, row).
CUtensorMap describe(const GemmMatrix& matrix, int box_rows);

// The same in boxes of 128 x 128, which are not swizzled.
CUtensorMap describe_tiles(const GemmMatrix& matrix);

// Indexed by (column, -zeros, first row): `zeros` lines of zeros, and then rows until the box is
// full. This is how a sum over rows stops at the end of a group.
CUtensorMap describe_ragged(const GemmMatrix& matrix, int box_rows);

// Writes a copy of `model` for each address, to `maps` on the device.
void describe_each(DeviceStream stream, const CUtensorMap& model,
                   const std::vector<Address>& addresses, Address maps);

}  // namespace te_backend::sm90
