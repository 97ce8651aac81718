"""torch_npu.contrib against PyTorch on the CPU, or against values that can be worked out by hand."""

import copy
import functools
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_npu
from torch_npu.contrib import function, module
from torch_npu.contrib.function import anchor_generator
from torch_npu.contrib.module import channel_shuffle, deform_conv, focus, multihead_attention

pytestmark = pytest.mark.filterwarnings("ignore:torch_npu.contrib.* is deprecated")
assert_close = functools.partial(torch.testing.assert_close, check_device=False, rtol=1e-4, atol=1e-4)


def on_npu(values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device="npu")


def assert_same_with_gradients(actual, expected, *inputs):
    """Calls the first on npu and the second on the CPU."""
    seen = []
    for call, device in ((actual, "npu"), (expected, "cpu")):
        leaves = [each.detach().to(device).requires_grad_() for each in inputs]
        result = call(*leaves)
        result = torch.cat(result, 1) if isinstance(result, tuple) else result
        weights = torch.arange(result.numel(), device=device).cos().view_as(result)
        seen.append([result, *torch.autograd.grad(result, leaves, weights)])
    assert_close(*seen)


def test_the_package_has_its_parts_names():
    assert torch_npu.contrib.roll is function.roll and torch_npu.contrib.Focus is module.Focus
    with pytest.warns(FutureWarning, match="use torch.nn.Mish"):
        module.activations.Mish()


def test_small_functions_and_layers():
    x, y = torch.randn(2, 3, 4, 5), torch.randn(2, 3, 6, 5)
    activations = module.activations
    for ours, theirs in [
        (activations.Mish(), F.mish),
        (activations.SiLU(), F.silu),
        (activations.Swish(), F.silu),
        (lambda x: function.roll(x, (1, -2), (1, 2)), lambda x: x[:, [2, 0, 1]][:, :, [2, 3, 0, 1]]),
        (lambda x: function.npu_fast_condition_index_put(x, x > 0, 7), lambda x: x.masked_fill(x > 0, 7)),
        (module.DropoutWithByteMask(0.5).eval(), torch.clone),
        (lambda x: function.dropout_with_byte_mask(x, 1.0), lambda x: x * 0),
    ]:
        assert_same_with_gradients(ours, theirs, x)
    for product in (function.matmul_transpose, multihead_attention.Matmul_transpose):
        assert_same_with_gradients(product, functools.partial(torch.einsum, "abik,abjk->abij"), x, y)
    with pytest.raises(TypeError, match="bool"):
        function.npu_fast_condition_index_put(x, x, 0)
    with pytest.raises(ValueError, match="4 dimensions"):
        function.roll(x[0], (1, 1), (1, 2))


@pytest.mark.parametrize("shape", [(2, 3, 4, 4), (8, 4, 128, 8)])
def test_attentions_weights(shape):
    def fused(scores, mask):
        return function.fuse_add_softmax_dropout(False, nn.Identity(), mask, scores, 16)

    assert_same_with_gradients(
        fused, lambda scores, mask: (scores / 4 + mask).softmax(-1), *torch.randn(2, *shape)
    )


def test_boxes_are_encoded_and_decoded():
    anchors, boxes = on_npu([[0, 0, 9, 9]]), on_npu([[5, 0, 24, 9]])
    deltas = function.npu_bbox_coder_encode_xyxy2xywh(anchors.half(), boxes, stds=[1, 1, 2, 1])
    assert_close(deltas, on_npu([[1, 0, math.log(2) / 2, 0]]))
    assert_close(
        function.npu_bbox_coder_decode_xywh2xyxy(anchors, deltas, stds=[1, 1, 2, 1]), boxes, rtol=1e-3
    )
    cells = function.npu_bbox_coder_encode_yolo(on_npu([[0, 0, 8, 8]]), on_npu([[-2, 0, 14, 8]]), on_npu([8]))
    assert_close(cells, on_npu([[0.75, 0.5, math.log(2), 0]]))
    with pytest.raises(ValueError, match="as many boxes"):
        function.npu_bbox_coder_encode_yolo(anchors, boxes.repeat(2, 1), boxes)
    flags = function.npu_single_level_responsible_flags(
        [2, 2], on_npu([[9, 1, 13, 5]], torch.int32), [8, 8], 2
    )
    assert flags.tolist() == [0, 0, 1, 1, 0, 0, 0, 0]
    assert anchor_generator.box_dtype_check(flags).dtype == torch.float32


def test_overlaps():
    one, two = on_npu([[0, 0, 0.2, 0.2]]), on_npu([[0.1, 0, 0.3, 0.2], [0.5, 0.5, 0.6, 0.6]])
    assert_close(function.npu_ptiou(one, two, is_normalized=True), on_npu([[1 / 3, 0]]), atol=1e-3, rtol=0)
    centred, other = on_npu([[1, 1, 2, 2]]), on_npu([[2, 1, 2, 2]])
    assert_close(function.npu_giou(centred, other).item(), 1 / 3)
    for penalized in (function.npu_diou, function.npu_ciou):
        assert_close(penalized(centred.T, other.T).item(), 1 / 3 - 1 / 13)


def test_suppression_keeps_the_best_of_each_class():
    boxes = on_npu([[0, 0, 10, 10], [0, 0, 10, 11], [20, 20, 30, 30]])
    scores = on_npu([[0.5, 0, 1], [0.75, 0, 1], [0, 0.5, 1]])
    rows, classes = function.npu_multiclass_nms(boxes, scores, max_num=2, score_factors=on_npu([1, 1, 0.5]))
    assert rows.tolist() == [[0, 0, 10, 11, 0.75], [20, 20, 30, 30, 0.25]] and classes.tolist() == [0, 1]
    rows, _ = function.npu_batched_multiclass_nms(
        boxes.expand(2, 3, 4), torch.stack([scores, scores / 2]), max_num=1
    )
    assert rows[:, 0, 4].tolist() == [0.75, 0.375]


@pytest.mark.parametrize(("groups", "split"), [(2, True), (2, False), (3, False)])
def test_channels_are_shuffled(groups, split):
    layer = module.ChannelShuffle(6, groups, split)
    assert_same_with_gradients(
        layer, lambda *xs: F.channel_shuffle(torch.cat(xs, 1), groups), *torch.randn(2, 2, 3, 2, 2)
    )
    layer.check_self(torch.ones(1))
    assert layer.checked


def test_the_shuffles_functions():
    order, inputs = on_npu([0, 2, 1, 3], torch.int32), torch.randn(2, 2, 2, 3)
    halves = order.chunk(2)
    for shuffle in (
        lambda *xs: channel_shuffle.IndexSelectFullImplementation.apply(*xs, order, *halves),
        lambda *xs: channel_shuffle.IndexSelectHalfImplementation.apply(*xs, *halves, *halves),
        lambda *xs: channel_shuffle.indexselect_full_implementation_forward(*xs, order),
        lambda *xs: channel_shuffle.indexselect_half_implementation_forward(*xs, *halves),
    ):
        assert_same_with_gradients(shuffle, lambda *xs: torch.stack(xs, 2).flatten(1, 2), *inputs)


def test_focus_folds_pixels_into_channels():
    layer, x = module.Focus(1, 2, 3).eval(), torch.randn(1, 1, 4, 6)
    folded = F.pixel_unshuffle(x, 2)[:, [0, 2, 1, 3]]
    convolved = F.conv2d(folded, layer.conv.conv.weight, padding=1)
    assert isinstance(layer.conv, focus.Conv) and focus.autopad([3, 5]) == [1, 2]
    assert_close(torch.cat(focus.fast_slice(x), 1), folded)
    assert_close(layer.npu()(x.npu()), F.leaky_relu(convolved, 0.1))
    assert_close(layer.conv.fuseforward(folded.npu()), F.leaky_relu(convolved, 0.1))


def test_smoothed_labels():
    target, loss = torch.tensor([0, 3, 1]), module.LabelSmoothingCrossEntropy(5, 0.2)
    expected = functools.partial(F.cross_entropy, target=target, label_smoothing=0.25)
    assert_same_with_gradients(lambda x: loss(x, target.npu()), expected, torch.randn(3, 5))


def test_the_lstm_is_a_bidirectional_one():
    ours, theirs = module.bidirectional_lstm.BiLSTM(3, 4), nn.LSTM(3, 4, bidirectional=True)
    reverse = {f"{name}_reverse": value for name, value in ours.bw_rnn.state_dict().items()}
    theirs.load_state_dict(ours.fw_rnn.state_dict() | reverse)
    assert_same_with_gradients(ours.npu(), lambda x: theirs(x)[0], torch.randn(5, 2, 3))


def test_batch_norms_count_in_int32():
    layer = module.FastBatchNorm2d(3).npu()
    assert_same_with_gradients(layer, nn.BatchNorm2d(3), torch.randn(2, 3, 4, 4))
    assert (layer.num_batches_tracked.dtype, layer.num_batches_tracked.item()) == (torch.int32, 1)


def test_a_deformable_convolution_moves_its_samples():
    layer = module.ModulatedDeformConv(2, 3, (2, 3), pack=False).npu()
    weight, x = layer.weight.detach().cpu(), torch.randn(1, 2, 6, 6)
    # Each sample lies one row further down.
    offsets = on_npu([1, 0] * 6).view(1, 12, 1, 1).expand(1, 12, 5, 4)

    def shifted(x, mask):
        columns = F.unfold(F.pad(x, (0, 0, -1, 1)), (2, 3)).view(1, 2, 6, 5, 4)
        return torch.einsum("bckhw,bkhw,ock->bohw", columns, mask, weight.flatten(2))

    assert_same_with_gradients(lambda x, mask: layer((x, offsets, mask)), shifted, x, torch.rand(1, 6, 5, 4))
    assert isinstance(
        layer((x.npu(), offsets, offsets[:, :6])).grad_fn,
        deform_conv.ModulatedDeformConv2dFunction._backward_cls,
    )


def test_a_deformable_convolution_learns_its_offsets():
    layer, x = (
        module.ModulatedDeformConv(2, 2, 3, padding=1, bias=False).npu(),
        torch.randn(1, 2, 4, 4, device="npu"),
    )
    layer.init_param()
    assert_close(layer(x), F.conv2d(x, layer.weight, padding=1) / 2)
    moves = layer.conv_offset.bias
    with torch.no_grad():
        moves.fill_(0.4)
    layer(x).sum().backward()
    with torch.no_grad():
        before = layer(x).sum()
        moves[3] += 0.1
        assert_close((layer(x).sum() - before) / 0.1, moves.grad[3], atol=1e-3, rtol=1e-3)


def test_regions_are_pooled():
    regions, layer = on_npu([[0, 0, 0, 8, 4]]), module.ROIAlign((1, 2), 0.5, 2)
    assert_same_with_gradients(
        lambda x: layer(x, regions), lambda x: F.avg_pool2d(x, 2), torch.randn(1, 3, 2, 4)
    )
    with pytest.raises(ValueError, match=r"\[count, 5\]"):
        layer(regions, regions.T)
    planes = torch.arange(4.0, device="npu").view(1, 4, 1, 1).expand(1, 4, 4, 4)
    pooled = module.PSROIPool(2, 2, 1, 2, 1)(planes, on_npu([0, 0, 0, 3, 3]).view(1, 5, 1))
    assert pooled.tolist() == [[[[0, 1], [2, 3]]]]


@pytest.mark.parametrize(
    "enable",
    [
        (module.NpuCachedDropout, module.NpuCachedDropout.enable_dropout_ensemble, 400),
        (module.NpuFairseqDropout, module.NpuFairseqDropout.enable_dropout_ensemble, 401),
        (module.NpuDropPath, module.NpuDropPath.enable_droppath_ensemble, 402),
    ],
)
def test_dropping_begins_with_the_second_step(enable):
    kind, enable, rows = enable
    model, x = nn.Sequential(kind(0.5), kind(0.5)), torch.ones(rows, 8, device="npu")
    enable(model)
    assert torch.equal(model(x), x)
    for result in (model(x), model(x)):
        assert result.unique().tolist() == [0, 4] and 0.7 < result.mean().item() < 1.3
        assert (result == result[:, :1]).all().item() == (kind is module.NpuDropPath)


def test_batches_are_fetched_ahead():
    batches = [(torch.full((9000,), step), torch.tensor(step)) for step in range(3)]
    fetcher = module.Prefetcher(batches)
    fetcher.preload()
    seen = [fetcher.next() for _ in range(3)]
    assert_close(seen[:2], batches[1:])
    assert seen[0][0].is_npu and seen[2] == (None, None)


def filled(layer, **values):
    for name, value in values.items():
        getattr(layer, name).data = value
    return layer.npu()


def codes(*shape):
    return torch.randint(-5, 5, shape, dtype=torch.int8)


@pytest.mark.parametrize("kind", [module.LinearQuant, module.LinearA8W8Quant])
def test_a_quantized_linear_layer(kind):
    x, weight, bias = codes(3, 32), codes(4, 32), codes(4).int()
    layer = filled(
        kind(32, 4, output_dtype=torch.half), weight=weight, scale=torch.full((4,), 0.5), bias=bias
    )
    assert_close(layer(x.npu()), (F.linear(x.int(), weight.int(), bias) / 2).half())
    with pytest.raises(ValueError, match=r"both torch\.int8"):
        layer(x.int().npu())


def test_a_linear_layer_with_quantized_weights():
    x, weight, offset = codes(3, 32).half(), codes(4, 32), codes(4, 1).half()
    layer = module.LinearWeightQuant(32, 4, bias=False, antiquant_offset=True)
    layer = filled(
        layer, weight=weight, antiquant_scale=torch.full((4, 1), 0.5).half(), antiquant_offset=offset
    )
    assert_close(layer(x.npu()), F.linear(x.float(), (weight + offset).float() / 2).half())


@pytest.mark.parametrize("window", [(2, 1, 1, 1), ((1, 2), (0, 2), (2, 1), 2)])
def test_a_quantized_convolution(window):
    x, weight, bias = codes(2, 4, 6, 5), codes(6, 4 // window[-1], 3, 2), codes(6).int()
    scale = 0.5 ** torch.arange(6.0)
    layer = filled(
        module.QuantConv2d(4, 6, (3, 2), torch.half, *window), weight=weight, scale=scale, bias=bias
    )
    expected = F.conv2d(x.double(), weight.double(), bias.double(), *window) * scale.view(6, 1, 1)
    assert_close(layer(x.npu()), expected.half())
    with pytest.raises(RuntimeError, match="only from int8"):
        layer(x.half().npu())


def test_multihead_attention_takes_pytorchs_weights(monkeypatch):
    theirs, ours = nn.MultiheadAttention(32, 2, batch_first=True), module.MultiheadAttention(32, 2)
    before = copy.deepcopy(ours.q_proj.weight)
    ours.reset_parameters()
    assert not torch.equal(before, ours.q_proj.weight)
    state = theirs.state_dict()
    ours.upgrade_state_dict_named(state, "")
    ours.npu().load_state_dict(state)
    mask, x, memory = torch.zeros(2, 2, 16, 32, device="npu"), torch.randn(2, 16, 32), torch.randn(2, 32, 32)

    def attend(x, memory):
        return ours(x.flatten(0, 1), *[memory.flatten(0, 1)] * 2, 2, 16, 32, mask)[0]

    assert attend(x, memory) is None
    monkeypatch.setattr(multihead_attention._MHAConfig, "use_fussion_mha", False)
    multihead_attention._MHAConfig.set_fussion()
    assert_same_with_gradients(
        attend, lambda x, memory: theirs(x, memory, memory)[0].flatten(0, 1), x, memory
    )
    rows = memory.flatten(0, 1).npu()
    assert_close(
        ours.multi_attn(x.flatten(0, 1).npu(), rows, rows, mask, 2, 16), attend(x.npu(), memory.npu())
    )

    half = ours.multi_attn(x.flatten(0, 1).half().npu(), rows.half(), rows.half(), mask.half(), 2, 16)
    torch.testing.assert_close(half.float(), attend(x.npu(), memory.npu()), atol=0.01, rtol=0.01)

    ours.batch_size = 2
    assert torch.equal(ours.transpose_for_scores(rows)[1, 1], rows[32:, 16:])
    ours.prepare_for_onnx_export_(), ours.prepare_for_tpu_()
    assert ours.onnx_trace and ours.tpu and ours.apply_sparse_mask(mask, 16, 32, 2) is mask
