// Pools regions of feature maps into bins. Each pooling is a weighted sum down the rows, and another across
// the columns. A region is its image's index and its corners x1, y1, x2 and y2.

#include <algorithm>
#include <cmath>

#include <ATen/ops/zeros.h>
#include <c10/util/FunctionRef.h>

#include "vendor_ops/vision/schemas.h"

namespace anypu::vendor_ops {
namespace {

// What each bin takes of the pixels from `first` on, along one axis.
struct BinWeights {
  // Leaves out the pixels that no bin uses.
  BinWeights(const Tensor& all, c10::Device device) {
    const Tensor used = all.any(0).nonzero();
    first = used.numel() == 0 ? 0 : used[0].item<int64_t>();
    weights = all.slice(1, first, used.numel() == 0 ? 0 : used[-1].item<int64_t>() + 1).to(device);
  }
  int64_t first;
  Tensor weights;
};

struct PooledRegion {
  bool is_empty() const { return down.weights.numel() == 0 || across.weights.numel() == 0; }
  Tensor pixels_in(const Tensor& images) const {
    ANYPU_EXPECT_VALUE(image >= 0 && image < images.size(0), "rois names the image ", image,
                       ", but there are ", images.size(0));
    return images[static_cast<int64_t>(image)]
        .narrow(1, down.first, down.weights.size(1))
        .narrow(2, across.first, across.weights.size(1));
  }

  float image;
  BinWeights down, across;
};

// `weigh` gets an axis, 0 for y, and the region's ends along it.
std::vector<PooledRegion> pooled_regions(const Tensor& rois,
                                         c10::function_ref<Tensor(int, float, float)> weigh) {
  const Tensor on_host = as_float(rois).cpu();
  ANYPU_EXPECT_VALUE(on_host.isfinite().all().item<bool>(), "rois must be finite");
  const auto all = on_host.accessor<float, 2>();
  std::vector<PooledRegion> regions;
  regions.reserve(all.size(0));
  for (int64_t i = 0; i < all.size(0); ++i) {
    regions.push_back({all[i][0],
                       {weigh(0, all[i][2], all[i][4]), rois.device()},
                       {weigh(1, all[i][1], all[i][3]), rois.device()}});
  }
  return regions;
}

// The mean of evenly spaced samples, each between two pixels. Samples more than a pixel outside count as 0.
Tensor aligned_bins(float start, float length, int64_t bins, int64_t samples, int64_t pixels) {
  Tensor all = at::zeros({bins, pixels}, at::kFloat);
  auto weights = all.accessor<float, 2>();
  if (samples <= 0) samples = static_cast<int64_t>(std::ceil(length / bins));
  for (int64_t sample = 0; pixels > 0 && sample < bins * samples; ++sample) {
    const float place = start + (sample + 0.5f) * length / (bins * samples);
    if (place < -1 || place > pixels) continue;
    const float inside = std::clamp<float>(place, 0, pixels - 1);
    const auto low = static_cast<int64_t>(inside);
    weights[sample / samples][low] += (low + 1 - inside) / samples;
    weights[sample / samples][std::min(low + 1, pixels - 1)] += (inside - low) / samples;
  }
  return all;
}

// Mode 1 counts the last pixel in. Modes 2 and 3 shift by half a pixel, and allow regions below a pixel.
template <typename Arguments>
std::vector<PooledRegion> aligned_regions(const Arguments& a, int64_t mode, c10::IntArrayRef images) {
  return pooled_regions(a.rois, [&](int axis, float first, float last) {
    const auto scale = static_cast<float>(a.spatial_scale);
    const float length = (last + (mode == 1 ? 1 : 0) - first) * scale;
    return aligned_bins(first * scale - (mode >= 2 ? 0.5f : 0), mode >= 2 ? length : std::max(length, 1.0f),
                        axis == 0 ? a.pooled_height : a.pooled_width, a.sample_num, images[2 + axis]);
  });
}

const Define<NpuRoiAlign> kAlignRegions({
    .contract =
        R"(input: float[batch, channels, height, width], rois: float[regions, 5], roi_end_mode = 0|1|2|3
                   -> input[regions, channels, pooled_height, pooled_width])",
    .compute =
        [](const NpuRoiAlign& a, Results out) {
          out[0].zero_();
          int64_t index = 0;
          for (const PooledRegion& region : aligned_regions(a, a.roi_end_mode, a.input.sizes())) {
            const Tensor bins = out[0][index++];
            if (!region.is_empty())
              bins.copy_(region.down.weights.matmul(as_float(region.pixels_in(a.input)))
                             .matmul(region.across.weights.t()));
          }
        },
});

const Define<NpuRoiAlignbk> kAlignRegionsBackward({
    .contract = "input: float[regions, channels, pooled_height, pooled_width], rois: float[regions, 5], "
                "roi_end_mode = 0|1|2|3|None",
    .prepare = [](const auto& a) -> Outputs {
      ANYPU_EXPECT(a.xdiff_shape.size() == 4 && std::ranges::min(a.xdiff_shape) >= 0 &&
                       a.input.sym_size(1) == a.xdiff_shape[1],
                   "xdiff_shape must have 4 sizes, and the channels of input");
      return {Output::tensor(c10::fromIntArrayRefSlow(a.xdiff_shape), a.input.scalar_type())};
    },
    .reference = [](const NpuRoiAlignbk& a) -> Tensors {
      const Tensor images = a.input.new_zeros(a.xdiff_shape, at::kFloat);
      int64_t index = 0;
      for (const PooledRegion& region : aligned_regions(a, a.roi_end_mode.value_or(1), a.xdiff_shape)) {
        const Tensor bins = as_float(a.input[index++]);
        if (!region.is_empty())
          region.pixels_in(images).add_(region.down.weights.t().matmul(bins).matmul(region.across.weights));
      }
      return {images};
    },
});

// Each bin is the mean of the whole pixels that it touches.
template <typename Arguments>
std::vector<PooledRegion> position_sensitive_regions(const Arguments& a, c10::IntArrayRef images) {
  return pooled_regions(a.rois.transpose(1, 2).flatten(0, 1), [&](int axis, float first, float last) {
    const auto scale = static_cast<float>(a.spatial_scale);
    const float start = std::nearbyint(first) * scale,
                step = std::max(std::nearbyint(last + 1) * scale - start, 0.1f) / a.group_size;
    const auto pixel = [&](float place) {
      return static_cast<int64_t>(std::clamp<float>(place, 0, images[2 + axis]));
    };
    Tensor all = at::zeros({a.group_size, images[2 + axis]}, at::kFloat);
    for (int64_t bin = 0; bin < a.group_size; ++bin) {
      const int64_t begin = pixel(std::floor(bin * step + start)),
                    end = pixel(std::ceil((bin + 1) * step + start));
      if (begin < end) all[bin].slice(0, begin, end).fill_(1.0 / (end - begin));
    }
    return all;
  });
}

// As [bins down, bins across, rows, columns], since each bin has a channel of its own.
Tensor weights_of_each_bin(const PooledRegion& region) {
  return region.down.weights.unsqueeze(1).unsqueeze(3) * region.across.weights.unsqueeze(1);
}

const Define<NpuPsRoiPooling> kPoolByPosition({
    .contract =
        R"(input: float[batch, output_dim*group_size*group_size, height, width], rois: float[batch, 5, regions]
                   -> input[batch*regions, output_dim, group_size, group_size])",
    .compute =
        [](const NpuPsRoiPooling& a, Results out) {
          out[0].zero_();
          int64_t index = 0;
          for (const PooledRegion& region : position_sensitive_regions(a, a.input.sizes())) {
            const Tensor bins = out[0][index++];
            if (region.is_empty()) continue;
            bins.copy_((region.pixels_in(a.input).unflatten(0, bins.sizes()) * weights_of_each_bin(region))
                           .flatten(3)
                           .sum(3));
          }
        },
    .gradient = "grad[0], input, rois -> input",
    .backward =
        [](const NpuPsRoiPooling& a, const Values&, const Values& grads) {
          return a.call.call("npu::npu_ps_roi_pooling_backward",
                             {{"output_grad", grads[0]}, {"input_size", a.input.sym_sizes().slice(2)}});
        },
});

const Define<NpuPsRoiPoolingBackward> kPoolByPositionBackward({
    .contract = "rois: float[batch, 5, regions], output_grad: float[batch*regions, output_dim, group_size, "
                "group_size]",
    .prepare = [](const auto& a) -> Outputs {
      ANYPU_EXPECT(a.input_size.size() >= 2 && a.input_size[0] >= 0 && a.input_size[1] >= 0,
                   "input_size must hold a height and a width");
      return {Output::tensor(
          {a.rois.sym_size(0), a.output_dim * a.group_size * a.group_size, a.input_size[0], a.input_size[1]},
          a.output_grad.scalar_type())};
    },
    .compute =
        [](const NpuPsRoiPoolingBackward& a, Results out) {
          const Tensor images = out[0].new_zeros(out[0].sizes(), at::kFloat);
          int64_t index = 0;
          for (const PooledRegion& region : position_sensitive_regions(a, images.sizes())) {
            const Tensor bins = a.output_grad[index++].unsqueeze(3).unsqueeze(4);
            if (!region.is_empty())
              region.pixels_in(images).add_((bins * weights_of_each_bin(region)).flatten(0, 2));
          }
          out[0].copy_(images);
        },
});

}  // namespace
}  // namespace anypu::vendor_ops
