#include "npu/kernels/parallel.h"

#include <atomic>

#include <ATen/Parallel.h>
#include <ATen/TensorIterator.h>
#include <ATen/ops/empty.h>

#include "npu/kernels/alias.h"

namespace anypu::npu {
namespace {

int64_t grain_for(int64_t cost) {
  return std::max<int64_t>(1, at::internal::GRAIN_SIZE / std::max<int64_t>(1, cost));
}

}  // namespace

void parallel_ranges(int64_t count, int64_t cost, c10::function_ref<void(int64_t, int64_t)> work) {
  if (count == 0) return;
  if (count <= grain_for(cost)) return work(0, count);
  // One byte stands for each index. None is touched.
  const at::Tensor indices = at::empty({count}, at::kByte);
  const auto* first = static_cast<const char*>(indices.const_data_ptr());
  at::TensorIteratorConfig().add_output(indices).add_const_input(indices).build().for_each(
      [&](char** data, const int64_t* /*strides*/, int64_t size, int64_t /*outer*/) {
        work(data[0] - first, data[0] - first + size);
      },
      grain_for(cost));
}

void parallel_jobs(int64_t count, c10::function_ref<void(int64_t)> work) {
  const int64_t threads = at::get_num_threads();
  std::atomic<int64_t> next{0};
  const auto take_jobs = [&](int64_t /*begin*/, int64_t /*end*/) {
    const KernelScope scope;
    for (int64_t job = next++; job < count; job = next++) work(job);
  };
  // With few jobs, the threads are better spent inside each operator.
  if (count * 2 <= threads) return take_jobs(0, 1);
  parallel_ranges(threads, at::internal::GRAIN_SIZE, take_jobs);
}

void parallel_rows(at::TensorList tensors, c10::function_ref<void(char* const*)> work) {
  if (tensors[0].numel() == 0) return;
  at::TensorIteratorConfig config;
  config.resize_outputs(false).add_owned_output(tensors[0].select(-1, 0));
  for (const at::Tensor& input : tensors.slice(1)) config.add_owned_const_input(input.select(-1, 0));
  const size_t count = tensors.size();
  config.build().for_each(
      [&](char** data, const int64_t* strides, int64_t inner, int64_t outer) {
        std::vector<char*> row(data, data + count);
        for (int64_t j = 0; j < outer; ++j) {
          for (int64_t i = 0; i < inner; ++i) {
            for (size_t t = 0; t < count; ++t) row[t] = data[t] + i * strides[t] + j * strides[count + t];
            work(row.data());
          }
        }
      },
      grain_for(tensors[0].size(-1)));
}

}  // namespace anypu::npu
