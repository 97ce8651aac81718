"""The vendor's convolutions and detection operators, against formulas in float64."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F

import torch_npu
from fused.checking import assert_near, check, leaf, on_npu
from fused.families.vision import corners


def test_convolutions_are_pytorchs():
    given = [leaf(2, 4, 6, 5), leaf(6, 2, 3, 2), leaf(6)]
    window = [2, 1], [1, 0], [1, 2], 2
    check(torch_npu.npu_convolution, F.conv2d, *given, *window)
    y = check(torch_npu.npu_conv2d, F.conv2d, *(x.detach() for x in given), *window)
    x, weight = (x.detach().npu() for x in given[:2])
    found = torch_npu.npu_conv2d_backward(x, y, weight, *window, [True, True, False])
    expected = torch.autograd.grad(F.conv2d(*given, *window), given[:2], y.cpu())
    assert found[2] is None
    for actual, wanted in zip(found[:2], expected, strict=True):
        assert_near(actual, wanted)
    check(
        torch_npu.npu_conv3d,
        F.conv3d,
        torch.randn(1, 2, 4, 4, 4),
        torch.randn(3, 2, 2, 2, 2),
        None,
        *[[1, 2, 1]] * 3,
        1,
    )

    def transposed(x, weight, bias, padding, extra, stride, dilation, groups):
        return F.conv_transpose2d(x, weight, bias, stride, padding, extra, groups, dilation)

    given, window = [leaf(2, 4, 3, 5), leaf(4, 3, 3, 2), leaf(6)], ([1, 0], [1, 0], [2, 1], [1, 2], 2)
    check(torch_npu.npu_convolution_transpose, transposed, *given, *window)
    check(torch_npu.npu_conv_transpose2d, transposed, *(x.detach() for x in given), *window)


def sample(images, y, x, **options):
    grid = torch.stack([x / (images.shape[3] - 1), y / (images.shape[2] - 1)], -1) * 2 - 1
    return F.grid_sample(images, grid, align_corners=True, **options)


def test_the_deformable_convolution():
    def formula(x, weight, offset, bias, *_):
        moves, total = offset.unflatten(1, (3, 2, 2, 3)), bias[:, None, None]
        rows, columns = torch.arange(3)[:, None] * 2 - 1, torch.arange(4) - 2
        for group, i, j in itertools.product(range(2), range(2), range(3)):
            dx, dy, factor = moves[:, :, group, i, j].unbind(1)
            own = slice(2 * group, 2 * group + 2)
            values = sample(x[:, own], rows + i + dy, columns + 2 * j + dx) * factor[:, None]
            total = total + torch.einsum("bchw,fc->bfhw", values, weight[:, own, i, j])
        return total

    given = leaf(2, 4, 5, 6), leaf(3, 4, 2, 3), leaf(2, 36, 3, 4), leaf(3)
    check(
        torch_npu.npu_deformable_conv2d,
        formula,
        *given,
        [2, 3],
        [1, 1, 2, 1],
        [1, 0, 2, 0],
        [1, 1, 1, 2],
        1,
        2,
    )


@pytest.mark.parametrize(("mode", "samples"), [(0, 2), (1, 0), (2, 3), (3, 0)])
def test_aligned_regions(mode, samples):
    images, rois = (
        torch.randn(2, 3, 7, 8),
        torch.tensor([[1, 1.3, 2, 11, 9.5], [0, -6, 4, 3, 19], [1, 5, 5, 5.5, 6]]),
    )
    wide, expected = images.double().requires_grad_(), []
    for image, *box in rois.tolist():
        axes = []
        for first, last, bins in [(box[1], box[3], 2), (box[0], box[2], 3)]:
            length = max((last + (mode == 1) - first) / 2, 1 if mode < 2 else 0)
            count = bins * (samples or math.ceil(length / bins))
            axes.append(first / 2 - (mode >= 2) / 2 + (torch.arange(count).double() + 0.5) * length / count)
        y, x = torch.meshgrid(*axes, indexing="ij")
        values = sample(wide[int(image)][None], y[None], x[None], padding_mode="border")
        expected.append(F.adaptive_avg_pool2d(values * ((y >= -1) & (y <= 7) & (x >= -1) & (x <= 8)), (2, 3)))
    found = torch_npu.npu_roi_align(images.npu(), rois.npu(), 0.5, 2, 3, samples, mode)
    assert_near(found, torch.cat(expected))
    grad = torch_npu.npu_roi_alignbk(found, rois.npu(), images.shape, 3, 2, 0.5, samples, mode)
    assert_near(grad, *torch.autograd.grad(torch.cat(expected), wide, found.cpu().double()))


def test_position_sensitive_pooling():
    def formula(x, *_):
        first = F.adaptive_avg_pool2d(x[0, :, 1:6, :4], 2).view(3, 4, 4).diagonal(0, 1, 2)
        second = F.adaptive_avg_pool2d(x[1, :, 2:4, 3:], 2).view(3, 4, 4).diagonal(0, 1, 2)
        return torch.stack([first, second]).view(2, 3, 2, 2)

    rois = torch.tensor([[0, 0, 2, 7, 11], [1, 6, 4, 11, 7.0]])[..., None]
    check(torch_npu.npu_ps_roi_pooling, formula, leaf(2, 12, 6, 6), rois, 0.5, 2, 3)


def shared_and_areas(a, b):
    shared = (a[..., 2:].minimum(b[..., 2:]) - a[..., :2].maximum(b[..., :2])).clamp(min=0).prod(-1)
    return shared, *((box[..., 2:] - box[..., :2]).prod(-1) for box in (a, b))


def iou(a, b):
    shared, first, second = shared_and_areas(a, b)
    return shared / (first + second - shared)


@pytest.mark.parametrize("name", ["npu_iou", "npu_ptiou"])
def test_the_table_of_overlaps(name):
    boxes, truths = corners(5) * 20, corners(3) * 20
    shared, _, own = shared_and_areas(boxes, truths[:, None])
    for mode, expected in enumerate([iou(boxes, truths[:, None]), shared / own]):
        assert_near(getattr(torch_npu, name)(boxes.npu(), truths.npu(), mode), expected, torch.float16)


@pytest.mark.parametrize("name", ["npu_giou", "npu_diou", "npu_ciou"])
def test_box_losses(name):
    def formula(first, second, _, is_cross):
        first, second = first.T[None], second.T[:, None] if is_cross else second.T[None]
        a, b = (
            torch.cat([c[..., :2] - c[..., 2:] / 2, c[..., :2] + c[..., 2:] / 2], -1) for c in (first, second)
        )
        hull = a[..., 2:].maximum(b[..., 2:]) - a[..., :2].minimum(b[..., :2])
        if name == "npu_giou":
            shared, *areas = shared_and_areas(a, b)
            return (iou(a, b) - (hull.prod(-1) - sum(areas) + shared) / hull.prod(-1)).T
        result = iou(a, b) - (first - second)[..., :2].square().sum(-1) / hull.square().sum(-1)
        v = (4 / math.pi**2) * (
            second[..., 2].atan2(second[..., 3]) - first[..., 2].atan2(first[..., 3])
        ) ** 2
        return result if name == "npu_diou" else result - v * (v / (1 - iou(a, b) + v)).detach()

    for is_cross in [False] if name == "npu_giou" else [False, True]:
        boxes = [(torch.rand(4, 9) + 0.2).requires_grad_() for _ in range(2)]
        check(getattr(torch_npu, name), formula, *boxes, True, is_cross)


def test_the_complete_loss_may_divide_by_the_truth_alone():
    outer, inner = torch.tensor([[0.0, 0, 4, 4], [0, 0, 2, 2]]).npu()[..., None]
    assert_near(torch_npu.npu_ciou(outer, inner, True, False, 1), torch.ones(1, 1))
    assert_near(torch_npu.npu_ciou(inner, outer, True, False, 1), torch.full((1, 1), 0.25))


def test_decoding_undoes_encoding():
    anchors, truths, coding = corners(6).npu(), corners(6).npu(), (0.1, 0, -0.1, 0.2, 1, 2, 0.5, 1)
    deltas = torch_npu.npu_bounding_box_encode(anchors, truths, *coding)
    found = torch_npu.npu_bounding_box_decode(anchors, deltas, *coding, [4, 9], 0.01)
    assert_near(found, truths.cpu().minimum(torch.tensor([8, 3, 8, 3])), torch.float16)
    anchors, truths = (torch.cat([x, torch.randn(6, 1).npu() * 20], 1).T[None] for x in (anchors, truths))
    deltas = torch_npu.npu_rotated_box_encode(anchors, truths, torch.ones(5).npu())
    assert_near(torch_npu.npu_rotated_box_decode(anchors, deltas, torch.ones(5).npu()), truths.cpu())


def test_encodings_of_one_box():
    anchor, truth = torch.tensor([[0.0, 0, 3, 7]]).npu(), torch.tensor([[0.0, 2, 7, 5]]).npu()
    found = torch_npu.npu_bounding_box_encode(anchor, truth, 0, 0, 0, 0, 1, 1, 1, 1)
    assert_near(found, torch.tensor([[0.5, 0, math.log(2), -math.log(2)]]), torch.float16)
    found = torch_npu.npu_yolo_boxes_encode(anchor, truth, torch.tensor([8]).int().npu())
    assert_near(found, torch.tensor([[0.75, 0.5, math.log(7 / 3), math.log(3 / 7)]]))
    anchor, truth = (F.pad(x, (0, 1), value=angle)[..., None] for x, angle in [(anchor, -45), (truth, 45)])
    found = torch_npu.npu_rotated_box_encode(anchor, truth, torch.ones(5).npu())
    assert_near(found[0].T, torch.tensor([[2 / 3, 0, math.log(7 / 3), math.log(3 / 7), 2]]))


def test_anchors_are_flagged_and_assigned():
    boxes = torch.tensor([[8.0, 0, 12, 2], [0, 4, 2, 9]]).npu()
    assert (
        torch_npu.npu_anchor_response_flags(boxes, [2, 3], [4, 4], 2).tolist() == [0] * 4 + [1] * 4 + [0] * 4
    )
    overlaps = torch.tensor([[0.7, 0.1, 0.9, 0.2, 0.0], [0.1, 0.3, 0.2, 0.3, 0.1]])
    (by_anchor, truth), (by_truth, anchor) = overlaps.max(0), overlaps.max(1)
    given = [
        -torch.ones(5),
        overlaps,
        torch.tensor([1, 1, 0, 1, 1]).byte(),
        by_anchor,
        truth.int(),
        by_truth,
        anchor.int(),
    ]
    for ties, expected in [(True, [1, 2, -1, 2, -1]), (False, [1, 2, -1, -1, -1])]:
        assert torch_npu.npu_grid_assign_positive(*on_npu(given), 2, 0.5, 0.0, ties).tolist() == expected


def survivors(boxes, scores, least=0.0):
    left, kept = [i for i in scores.argsort(descending=True).tolist() if scores[i] > least], []
    while left:
        kept.append(left[0])
        left = [i for i in left[1:] if iou(boxes[i], boxes[kept[-1]]) <= 0.4]
    return kept


def test_suppression():
    boxes, scores = corners(30), torch.rand(30, 3)
    own, kept = scores[:, 0], survivors(boxes, scores[:, 0], 0.2)
    found, count = torch_npu.npu_nms_v4(*on_npu([boxes, own, 30, torch.tensor(0.4), torch.tensor(0.2)]))
    assert found.tolist() == kept + [0] * (30 - count.item())
    found, count = torch_npu.npu_nms_rotated(F.pad(boxes, (0, 1), value=180).npu(), own.npu(), 0.4, 0.2, 3, 1)
    assert found.tolist() == kept[:3] and count.tolist() == [3]
    order = own.argsort(descending=True)
    mask = torch_npu.npu_nms_with_mask(torch.cat([boxes, scores[:, :1]], 1)[order].npu(), 0.4)[2]
    assert order[mask.cpu().bool()].tolist() == survivors(boxes, own)

    best = [(scores[i, c].item(), i, c) for c in range(3) for i in survivors(boxes, scores[:, c], 0.2)[:2]]
    values, rows, classes = zip(*sorted(best, reverse=True), strict=True)
    found = torch_npu.npu_batch_nms(boxes[None, :, None].npu(), scores[None].npu(), 0.2, 0.4, 2, 7)
    expected = [[*boxes[list(rows)].tolist(), [0] * 4], [*values, 0], [*classes, 0], 6]
    assert [result[0].tolist() for result in found] == expected


def test_rotated_overlaps_are_the_points_in_both():
    first, second = torch.rand(2, 1, 4, 5) * torch.tensor([2, 2, 3, 3, 360]) + torch.tensor([-1, -1, 1, 1, 0])
    y, x = torch.meshgrid(*[torch.arange(-4, 4, 0.02)] * 2, indexing="ij")

    def inside(boxes):
        cx, cy, width, height, angle = boxes[0].T[..., None]
        local = torch.complex(x.flatten() - cx, y.flatten() - cy) * torch.exp(-1j * angle.deg2rad())
        return ((local.real.abs() < width / 2) & (local.imag.abs() < height / 2)).float()

    shared = inside(first) @ inside(second).T * 0.02**2
    either = first[..., 2:4].prod(-1).T + second[..., 2:4].prod(-1) - shared
    for operator, expected in [
        (torch_npu.npu_rotated_overlaps, shared),
        (torch_npu.npu_rotated_iou, shared / either),
    ]:
        torch.testing.assert_close(
            operator(first.npu(), second.npu())[0].cpu(), expected, atol=0.02, rtol=0.01
        )


def test_a_random_choice_takes_different_flagged_places():
    flags = (torch.rand(5, 6) > 0.5).npu()
    places, valid = torch_npu.npu_random_choice_with_mask(flags, 40, 1, 2)
    assert sorted(places[valid].tolist()) == flags.nonzero().tolist() != places[valid].tolist()
    assert places.equal(torch_npu.npu_random_choice_with_mask(flags, 40, 1, 2)[0])
    assert not torch_npu.npu_random_choice_with_mask(flags, 9)[0].equal(
        torch_npu.npu_random_choice_with_mask(flags, 9)[0]
    )


def test_adding_blocks_of_channels():
    x, y = torch.randn(2, 40, 3, 2), torch.randn(2, 32, 3, 2)
    assert_near(torch_npu.npu_stride_add(x.npu(), y.npu(), 1, 0, 2), F.pad(x[:, 16:], (0, 0, 0, 0, 0, 8)) + y)


@pytest.mark.parametrize(
    ("with_offset", "low", "high", "offset"), [(False, -127, 127, 0), (True, -55, 200, -73)]
)
def test_the_search_finds_the_scale_that_made_the_data(with_offset, low, high, offset):
    data = torch.arange(low, high + 1) * 0.25
    # The percentiles are then the least value, and 4 / 5 of the greatest.
    given = data, data[:1], data[:1] + 2 * (0.8 * data[-1] - data[0]), torch.tensor([1, len(data)]).int()
    given = given if with_offset else (data, data[:1] * 0.8, data[:1] * -2.4, given[3])
    scale, found = torch_npu.npu_ifmr(*on_npu(given), 1.0, 0.9, 1.0, 1.5, 0.05, with_offset)
    assert scale.item() == pytest.approx(0.25) and found.item() == offset
