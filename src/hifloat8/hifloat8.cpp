#include "anypu/hifloat8.h"

#include <array>
#include <cstring>
#include <map>
#include <mutex>

#include <ATen/TensorIterator.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty_like.h>
#include <torch/library.h>

#include "base/text.h"
#include "cuda_driver/runtime_kernel.h"
#include "hifloat8/core/codec.h"
#include "hifloat8/core/gpu_source.h"

namespace anypu::hifloat8 {
namespace {

constexpr int64_t kCodecGrain = 1 << 17;
constexpr int64_t kBufferElements = 1024;

core::Format format_of(at::ScalarType dtype) {
  TORCH_CHECK_TYPE(dtype == at::kFloat || dtype == at::kHalf || dtype == at::kBFloat16,
                   "HiFloat8 converts to and from float32, float16 and bfloat16, but not ", dtype);
  if (dtype == at::kFloat) return core::Format::kFloat32;
  return dtype == at::kHalf ? core::Format::kFloat16 : core::Format::kBFloat16;
}

core::Encoding encoding_of(const at::Tensor& x, std::string_view rounding, bool saturate) {
  const std::string name = lower(trim(rounding));
  TORCH_CHECK_VALUE(name == "ties_away" || name == "hybrid",
                    "rounding must be 'ties_away' or 'hybrid', but is ", quote(rounding));
  return {format_of(x.scalar_type()), name == "hybrid", saturate};
}

template <typename Element>
void gather(const char* from, int64_t stride, int64_t count, char* to) {
  for (int64_t i = 0; i < count; ++i)
    std::memcpy(to + i * sizeof(Element), from + i * stride, sizeof(Element));
}

// Calls `convert(from, to, count)` on contiguous runs, on PyTorch's threads. `output` is dense.
void convert_runs(const at::Tensor& input, const at::Tensor& output,
                  c10::function_ref<void(const char*, char*, int64_t)> convert) {
  const int64_t input_size = input.element_size();
  const int64_t output_size = output.element_size();
  const auto collect = input_size == 4   ? gather<uint32_t>
                       : input_size == 2 ? gather<uint16_t>
                                         : gather<uint8_t>;
  const auto loop = [&](char** data, const int64_t* strides, int64_t inner, int64_t outer) {
    std::array<char, kBufferElements * 4> buffer;
    for (int64_t line = 0; line < outer; ++line) {
      char* to = data[0] + line * strides[2];
      const char* from = data[1] + line * strides[3];
      if (strides[1] == input_size) {
        convert(from, to, inner);
        continue;
      }
      for (int64_t done = 0; done < inner; done += kBufferElements) {
        const int64_t count = std::min(kBufferElements, inner - done);
        collect(from + done * strides[1], strides[1], count, buffer.data());
        convert(buffer.data(), to + done * output_size, count);
      }
    }
  };
  at::TensorIteratorConfig()
      .check_all_same_dtype(false)
      .add_output(output)
      .add_const_input(input)
      .build()
      .for_each(loop, kCodecGrain);
}

at::Tensor allocate_codes(const at::Tensor& x, std::string_view rounding, bool saturate) {
  encoding_of(x, rounding, saturate);
  return at::empty_like(x, x.options().dtype(at::kByte));
}

at::Tensor allocate_values(const at::Tensor& bytes, at::ScalarType dtype) {
  TORCH_CHECK_TYPE(bytes.scalar_type() == at::kByte, "HiFloat8 bytes must be uint8, but are ",
                   bytes.scalar_type());
  format_of(dtype);
  return at::empty_like(bytes, bytes.options().dtype(dtype));
}

at::Tensor encode_on_cpu(const at::Tensor& x, std::string_view rounding, bool saturate) {
  at::Tensor codes = allocate_codes(x, rounding, saturate);
  const core::Encoding encoding = encoding_of(x, rounding, saturate);
  convert_runs(x, codes, [&](const char* from, char* to, int64_t count) {
    core::encode(from, reinterpret_cast<uint8_t*>(to), count, encoding);
  });
  return codes;
}

at::Tensor decode_on_cpu(const at::Tensor& bytes, at::ScalarType dtype) {
  at::Tensor values = allocate_values(bytes, dtype);
  const core::Format format = format_of(dtype);
  convert_runs(bytes, values, [&](const char* from, char* to, int64_t count) {
    core::decode(reinterpret_cast<const uint8_t*>(from), to, count, format);
  });
  return values;
}

at::Tensor encode_through_host(const at::Tensor& x, std::string_view rounding, bool saturate) {
  return encode_on_cpu(x.detach().cpu(), rounding, saturate).to(x.device());
}

at::Tensor decode_through_host(const at::Tensor& bytes, at::ScalarType dtype) {
  return decode_on_cpu(bytes.cpu(), dtype).to(bytes.device());
}

// `output` is as empty_like makes it. Without an encoding, this decodes.
void convert_on_gpu(const at::Tensor& input, const at::Tensor& output,
                    std::optional<core::Encoding> encoding) {
  if (input.numel() == 0) return;
  static std::mutex mutex;
  static auto& kernels = *new std::map<std::tuple<int, at::ScalarType, at::ScalarType, bool, bool>,
                                       cuda_driver::RuntimeKernel>();
  const std::tuple key(input.get_device(), input.scalar_type(), output.scalar_type(),
                       encoding && encoding->hybrid, encoding && encoding->saturate);
  std::unique_lock lock(mutex);
  auto kernel = kernels.find(key);
  if (kernel == kernels.end()) {
    const std::string source = encoding ? core::gpu_encoder_source(*encoding)
                                        : core::gpu_decoder_source(format_of(output.scalar_type()));
    kernel = kernels.try_emplace(key, source, input.device()).first;
  }
  lock.unlock();

  const at::Tensor dense =
      input.is_non_overlapping_and_dense() ? input : at::empty_like(input).copy_(input.detach());
  const void* from = dense.const_data_ptr();
  void* to = output.mutable_data_ptr();
  int64_t count = input.numel();
  std::array<void*, 3> arguments{static_cast<void*>(&from), static_cast<void*>(&to), &count};
  kernel->second.launch(count / 8, arguments.data());
}

at::Tensor encode_on_gpu(const at::Tensor& x, std::string_view rounding, bool saturate) {
  if (!cuda_driver::RuntimeKernel::is_supported()) return encode_through_host(x, rounding, saturate);
  at::Tensor codes = allocate_codes(x, rounding, saturate);
  convert_on_gpu(x, codes, encoding_of(x, rounding, saturate));
  return codes;
}

at::Tensor decode_on_gpu(const at::Tensor& bytes, at::ScalarType dtype) {
  if (!cuda_driver::RuntimeKernel::is_supported()) return decode_through_host(bytes, dtype);
  at::Tensor values = allocate_values(bytes, dtype);
  convert_on_gpu(bytes, values, std::nullopt);
  return values;
}

template <typename Function>
auto typed_operator(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "").typed<Function>();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(anypu, library) {
  using c10::DispatchKey;
  const auto define = [&](const std::string& name, const char* signature, auto cpu, auto gpu, auto meta,
                          auto others) {
    library.def((name + signature).c_str(), {at::Tag::pt2_compliant_tag});
    library.impl(name.c_str(), torch::dispatch(DispatchKey::CPU, cpu));
    library.impl(name.c_str(), torch::dispatch(DispatchKey::CUDA, gpu));
    library.impl(name.c_str(), torch::dispatch(DispatchKey::Meta, meta));
    library.impl(name.c_str(), torch::dispatch(DispatchKey::CompositeExplicitAutograd, others));
    // Bytes have no gradient.
    library.impl(name.c_str(), torch::dispatch(DispatchKey::Autograd, torch::CppFunction::makeFallthrough()));
  };
  define("hifloat8_encode", "(Tensor x, str rounding='ties_away', bool saturate=False) -> Tensor",
         encode_on_cpu, encode_on_gpu, allocate_codes, encode_through_host);
  define("hifloat8_decode", "(Tensor bytes, ScalarType dtype) -> Tensor", decode_on_cpu, decode_on_gpu,
         allocate_values, decode_through_host);
}

at::Tensor encode(const at::Tensor& x, Rounding rounding, bool saturate) {
  static const auto op = typed_operator<decltype(encode_on_cpu)>("anypu::hifloat8_encode");
  return op.call(x, rounding == Rounding::kHybrid ? "hybrid" : "ties_away", saturate);
}

at::Tensor decode(const at::Tensor& bytes, at::ScalarType dtype) {
  static const auto op = typed_operator<decltype(decode_on_cpu)>("anypu::hifloat8_decode");
  return op.call(bytes, dtype);
}

}  // namespace anypu::hifloat8
