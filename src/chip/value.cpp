#include "chip/value.h"

#include <algorithm>

#include "base/text.h"
#include "chip/table.h"

namespace anypu::chip {

bool is_dtype(std::string_view name) {
  static const auto& names = *new std::vector(
      words_of("bool uint8 int8 int16 int32 int64 uint16 uint32 uint64 float16 bfloat16 float32 float64 "
               "complex32 complex64 complex128 "
               "float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2 "
               "qint8 quint8 qint32 quint4x2 quint2x4 bits1x8 bits2x4 bits4x2 bits8 bits16 "
               "uint1 uint2 uint3 uint4 uint5 uint6 uint7 int1 int2 int3 int4 int5 int6 int7"));
  return std::ranges::find(names, name) != names.end();
}

std::vector<std::string_view> read_dtypes(const Row& row, std::string_view column) {
  std::vector<std::string_view> names = words_of(row[column]);
  for (const std::string_view name : names) {
    if (!is_dtype(name)) row.refuse("there is no dtype " + quote(name));
  }
  return names;
}

}  // namespace anypu::chip
