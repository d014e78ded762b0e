// The kernels as XLA custom calls. Their Python callers have checked the shapes.
#include <algorithm>

#include "kernels.h"
#include "xla/ffi/api/ffi.h"

namespace calm {
namespace {

namespace ffi = xla::ffi;
using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;
using U32 = ffi::Buffer<ffi::U32>;

Real real_type(const ffi::AnyBuffer& buffer) {
  if (buffer.element_type() == ffi::F32) return Real::f32;
  return buffer.element_type() == ffi::F16 ? Real::f16 : Real::bf16;
}

ffi::Error packed_matmul(ffi::ThreadPool pool, F32 x, S32 start, S32 positions,
                         ffi::Buffer<ffi::U16> patches, ffi::RemainingArgs arrays,
                         ffi::Result<F32> y, int64_t format, int64_t bits, int64_t group_size) {
  Product p{};
  p.x = x.typed_data(), p.rows = x.dimensions()[0], p.inputs = x.dimensions()[1];
  p.y = y->typed_data(), p.size = y->dimensions()[1];
  p.format = Format(format), p.bits = bits, p.group_size = group_size;
  for (size_t i = 0; i < arrays.size(); i++) {
    const ffi::AnyBuffer array = *arrays.get<ffi::AnyBuffer>(i);
    p.arrays[i] = {static_cast<const char*>(array.untyped_data()), array.dimensions()[0],
                   Size(ffi::ByteWidth(array.element_type()))};
    p.outputs = array.dimensions()[1];
    if (i + 2 == arrays.size()) p.scale_type = real_type(array);
  }
  p.start = std::clamp<Size>(*start.typed_data(), 0, p.outputs - p.size);
  p.patch_positions = positions.typed_data(), p.patch_weights = patches.typed_data();
  p.patches = patches.element_count();
  multiply(p, int(pool.num_threads()));
  return ffi::Error::Success();
}

ffi::Error paged_attention(ffi::ThreadPool pool, F32 queries, S32 table, S32 lengths,
                           ffi::AnyBuffer keys, U32 key_headers, ffi::AnyBuffer values,
                           U32 value_headers, ffi::Result<F32> peak, ffi::Result<F32> total,
                           ffi::Result<F32> mixed, bool keys_by_channel, bool values_by_channel,
                           int64_t channels_per_header) {
  auto pages = [](const ffi::AnyBuffer& rows, const U32& headers, bool by_channel) {
    const Size bits = headers.element_count() ? rows.dimensions()[1] : 0;
    return Pages{rows.untyped_data(), headers.typed_data(), bits, real_type(rows), by_channel};
  };
  const auto shape = queries.dimensions();
  attend({queries.typed_data(), pages(keys, key_headers, keys_by_channel),
          pages(values, value_headers, values_by_channel), table.typed_data(), lengths.typed_data(),
          peak->typed_data(), total->typed_data(), mixed->typed_data(), shape[0], shape[1],
          shape[2], shape[3], table.dimensions()[1], channels_per_header},
         int(pool.num_threads()));
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(calm_packed_matmul, packed_matmul,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
        .Arg<F32>().Arg<S32>().Arg<S32>().Arg<ffi::Buffer<ffi::U16>>().RemainingArgs()
        .Ret<F32>()
        .Attr<int64_t>("format").Attr<int64_t>("bits").Attr<int64_t>("group_size"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(calm_paged_attention, paged_attention,
    ffi::Ffi::Bind().Ctx<ffi::ThreadPool>()
        .Arg<F32>().Arg<S32>().Arg<S32>()
        .Arg<ffi::AnyBuffer>().Arg<U32>().Arg<ffi::AnyBuffer>().Arg<U32>()
        .Ret<F32>().Ret<F32>().Ret<F32>()
        .Attr<bool>("keys_by_channel").Attr<bool>("values_by_channel")
        .Attr<int64_t>("channels_per_header"));
// clang-format on

extern "C" int calm_tile_width() { return int(tile_width()); }

// How many of the variants in build.py this processor can run. The portable library is asked.
extern "C" int calm_supported_variants() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
  return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni") ? 3 : 2;
#else
  return 1;
#endif
}

#pragma GCC visibility pop

}  // namespace calm
