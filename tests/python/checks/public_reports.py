"""Failures that people reported from real cards, each cut down to a few lines.

A test's docstring ends with its report, and a twin is the corrected program. The reductions are
model-written, and none ran on a card. Where the vendor's current source takes the call, the test says why
and expects a result. test_public_reports.py runs each class on its chip under `--fail-on refused`.
"""

import contextlib
import datetime
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import torch_npu

NZ = 29


@contextlib.contextmanager
def fails(words, error=RuntimeError):
    with pytest.raises(error, match=words):
        yield
        torch.npu.synchronize()


def rand(*shape, dtype=torch.bfloat16, device="npu"):
    return torch.randn(*shape).to(dtype).to(device)


def close(got, want, tolerance=3e-2):
    torch.testing.assert_close(got.cpu().float(), want.cpu().float(), atol=tolerance, rtol=tolerance)


def attention(q, k, v, keep=None):
    """The reference on the CPU, for [batch, heads, length, width]."""
    q, k, v = (each.cpu().float() for each in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v, None if keep is None else keep.cpu())


def fused_attention(q, hidden):
    scale = q.shape[-1] ** -0.5
    return torch_npu.npu_fusion_attention(q, q, q, q.shape[1], "BNSD", atten_mask=hidden, scale=scale)[0]


def padding(*shape):
    """True for the last four keys."""
    return (torch.arange(shape[-1]) >= shape[-1] - 4).expand(shape).contiguous().npu()


def infer(q, k, heads, **options):
    options = {"num_heads": heads, "num_key_value_heads": heads, "scale": q.shape[-1] ** -0.5} | options
    return torch_npu.npu_fused_infer_attention_score(q, k, k, **options)[0]


def packed_attention(q, length):
    return infer(
        q, q, q.shape[1], input_layout="TND", actual_seq_lengths=[length], actual_seq_lengths_kv=[length]
    )


def packed_reference(q):
    heads_first = q.transpose(0, 1)[None]
    return attention(heads_first, heads_first, heads_first)[0].transpose(0, 1)


class Decoding:
    """One token of two heads against a paged cache of 1,024 slots, of which 600 are in use."""

    def __init__(self):
        self.q, self.cache = rand(1, 2, 1, 64), rand(8, 128, 128)
        self.unused = torch.arange(1024, device="npu") >= 600
        keys = self.cache.view(1, 1024, 2, 64).transpose(1, 2)[:, :, :600]
        self.expected = attention(self.q, keys, keys)
        self.pages = {
            "block_table": torch.arange(8, dtype=torch.int32, device="npu")[None],
            "block_size": 128,
        }

    def __call__(self, **options):
        return infer(
            self.q, self.cache, 2, input_layout="BNSD", actual_seq_lengths_kv=[1024], **self.pages, **options
        )


def capture(body, **options):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, **options):
        result = body()
    graph.replay()
    torch.npu.synchronize()
    return result


@pytest.fixture
def internal_formats():
    torch.npu.config.allow_internal_format = True
    yield
    torch.npu.config.allow_internal_format = False


def experts(counted):
    x, weight = rand(8, 32), rand(2, 32, 16)
    counts = torch.tensor([4, 4, 0, 0][:counted], device="npu")
    options = {"group_list": counts, "split_item": 2, "group_type": 0, "group_list_type": 1}
    out = torch_npu.npu_grouped_matmul([x], [weight], **options)[0]
    close(out, torch.bmm(x.cpu().float().view(2, 4, 32), weight.cpu().float()).view(8, 16), 0.1)


def swap(sent, received, group):
    peer = 1 - dist.get_rank()
    both = [dist.P2POp(dist.isend, sent, peer, group), dist.P2POp(dist.irecv, received, peer, group)]
    for work in dist.batch_isend_irecv(both):
        work.wait()
    torch.npu.synchronize()


class TestA2:
    def test_rotary_table_of_float64(self):
        """FLUX doubles each column of a float64 table. https://github.com/huggingface/diffusers/issues/10428"""
        table = torch.rand(4, 8, dtype=torch.float64).npu()
        with fails("cannot be float64"):
            table.repeat_interleave(2, dim=1)

    def test_rotary_table_twin(self):
        table = torch.rand(4, 8)
        close(table.npu().repeat_interleave(2, dim=1), table.repeat_interleave(2, dim=1), 0)

    def test_logsumexp_of_bfloat16(self):
        """An entropy is taken from bfloat16 logits. https://github.com/verl-project/verl/pull/198"""
        # aclnn_logsumexp.cpp now lists bfloat16.
        logits = rand(4, 32)
        close(logits.logsumexp(-1), logits.cpu().float().logsumexp(-1))

    def test_float8_weights(self):
        """A float8 checkpoint is widened on the device. https://github.com/Ascend/pytorch/issues/100"""
        weight = torch.randn(4, 4).to(torch.float8_e4m3fn)
        with fails("cast to or from float8"):
            torch.empty(4, 4, dtype=torch.bfloat16, device="npu").copy_(weight.npu())

    def test_float8_twin(self):
        weight = torch.randn(4, 4).to(torch.float8_e4m3fn)
        close(torch.empty(4, 4, dtype=torch.bfloat16, device="npu").copy_(weight), weight, 0)

    def test_scaled_mm(self):
        """PyTorch's float8 product is called. https://github.com/flagos-ai/FlagGems/issues/3387"""
        x, one = torch.randn(16, 16).to(torch.float8_e4m3fn), torch.ones((), device="npu")
        with fails("only on the Ascend950"):
            torch._scaled_mm(x.npu(), x.npu().t(), one, one, out_dtype=torch.bfloat16)

    def test_linear_of_another_width(self):
        """A layer gets rows of the wrong width. https://github.com/vllm-project/vllm-ascend/issues/5297"""
        with fails("cannot be multiplied"):
            F.linear(rand(4, 24), rand(8, 16), rand(8))

    def test_device_as_a_number(self):
        """A tensor moves to a bare device number. https://github.com/Ascend/pytorch/issues/16"""
        # Since PyTorch 2.5 a number means the current accelerator.
        assert torch.ones(2).to(1).device == torch.device("npu:1")

    def test_cuda_as_a_default(self):
        """A helper makes its mask on CUDA unless told. https://github.com/huggingface/diffusers/pull/14765"""
        with fails("not compiled with CUDA", AssertionError):
            torch.zeros(1, device="cuda")

    def test_where_with_a_host_scalar(self):
        """One branch of `where` is a 0-D CPU tensor. https://github.com/huggingface/diffusers/issues/13015"""
        # WhereKernelNpuOpApi.cpp now moves such a tensor to the device.
        lengths = torch.tensor([3, 0], device="npu")
        assert torch.where(lengths > 0, lengths, torch.tensor(7)).tolist() == [3, 7]

    def test_where_twin(self):
        lengths = torch.tensor([3, 0], device="npu")
        assert torch.where(lengths > 0, lengths, torch.tensor(7, device="npu")).tolist() == [3, 7]

    def test_host_table_with_device_positions(self):
        """A rotary cache stayed on the CPU. https://github.com/LMCache/LMCache-Ascend/pull/71"""
        with fails("same device"):
            torch.rand(8, 4).index_select(0, torch.tensor([1, 5], device="npu"))

    def test_host_table_twin(self):
        table = torch.rand(8, 4)
        close(table.npu().index_select(0, torch.tensor([1, 5], device="npu")), table[[1, 5]], 0)

    def test_converting_copy_between_devices(self):
        """An adapter loads into another dtype and device. https://github.com/hiyouga/LlamaFactory/issues/9154"""
        # op_plugin_functions.yaml now exempts the cast from the check of devices.
        saved, weight = rand(8, 16, dtype=torch.float32), rand(8, 16, device="npu:1")
        close(weight.copy_(saved), saved)

    def test_mask_on_another_device(self):
        """A cached mask stays on the first device. https://github.com/huggingface/transformers/pull/38876"""
        with fails("npu:1 and npu:0"):
            fused_attention(rand(1, 2, 16, 32, device="npu:1"), padding(16, 16))

    def test_mask_on_another_device_twin(self):
        q, hidden = rand(1, 2, 16, 32, device="npu:1"), padding(16, 16).to("npu:1")
        close(fused_attention(q, hidden), attention(q, q, q, ~hidden))

    def test_mask_with_one_row_for_each_sample(self):
        """A padding mask is [B, 1, 1, S]. https://github.com/vllm-project/vllm-ascend/issues/6573"""
        with fails("atten_mask of shape"):
            fused_attention(rand(2, 2, 16, 32), padding(2, 1, 1, 16))

    def test_mask_with_one_row(self):
        """A padding mask is [1, S]. https://github.com/vllm-project/vllm-omni/issues/845"""
        with fails("atten_mask of shape"):
            fused_attention(rand(1, 2, 16, 32), padding(1, 16))

    def test_broadcast_mask_in_pytorchs_attention(self):
        """A bool mask is left to broadcast over queries. https://github.com/huggingface/diffusers/pull/13465"""
        # ScaledDotProductAttentionKernelNpuOpApi.cpp now expands the mask.
        q, keep = rand(2, 2, 16, 32), ~padding(2, 1, 1, 16)
        close(F.scaled_dot_product_attention(q, q, q, keep), attention(q, q, q, keep))

    def test_broadcast_mask_twin(self):
        q, keep = rand(2, 2, 16, 32), ~padding(2, 1, 16, 16)
        close(F.scaled_dot_product_attention(q, q, q, keep), attention(q, q, q, keep))

    def test_packed_heads_of_256(self):
        """Packed attention has heads of 256. https://github.com/vllm-project/vllm-ascend/pull/9632"""
        # fused_infer_attention_score_tiling.cpp now takes them without a mask, or in sparse mode 3 or 4.
        q = rand(8, 2, 256)
        close(packed_attention(q, 8), packed_reference(q))

    def test_packed_heads_of_256_twin(self):
        q = rand(1, 2, 8, 256)
        close(F.scaled_dot_product_attention(q, q, q), attention(q, q, q))

    def test_packed_heads_of_128(self):
        """Packed attention has heads of 128. https://github.com/vllm-project/vllm-ascend/issues/8045"""
        # The same kernel's later messages name 128 among its widths.
        q = rand(8, 2, 128)
        close(packed_attention(q, 8), packed_reference(q))

    def test_packed_queries_with_a_paged_cache(self):
        """Packed queries read a paged cache. https://github.com/vllm-project/vllm-ascend/issues/4373"""
        # fused_infer_attention_score_tiling.cpp now has a path for this.
        q, cache, table = rand(1, 1, 128), rand(1, 128, 128), torch.zeros(1, 1, dtype=torch.int32).npu()
        lengths = {"actual_seq_lengths": [1], "actual_seq_lengths_kv": [5]}
        out = infer(q, cache, 1, input_layout="TND", block_table=table, block_size=128, **lengths)
        close(out[None], attention(q[None], cache[None, :, :5], cache[None, :, :5]))

    def test_padded_tokens_left_out_of_the_lengths(self):
        """Eight packed tokens have lengths for five. https://github.com/vllm-project/vllm-ascend/issues/6076"""
        with fails("end at the 8 queries"):
            packed_attention(rand(8, 2, 128), 5)

    def test_packed_attention_without_a_mask(self):
        """A vision encoder gets the mean of its values. https://github.com/vllm-project/vllm-ascend/issues/13699"""
        # No source explains the defect, so it is not imitated.
        q = rand(16, 2, 128, dtype=torch.float16)
        close(packed_attention(q, 16), packed_reference(q))

    def test_decoding_with_a_broadcast_mask_or_bias(self):
        """Unused slots count although hidden. https://github.com/vllm-project/vllm-ascend/issues/15503"""
        decode = Decoding()
        with fails("pse_shift of shape"):
            decode(pse_shift=(decode.unused * -1e4).bfloat16().view(1, 1, 1, -1))
        # The manual allows this mask and no source explains the defect, so it is only a doubt.
        close(decode(atten_mask=decode.unused.view(1, 1, 1, -1)), decode.expected)

    def test_decoding_twin(self):
        decode = Decoding()
        close(decode(pse_shift=(decode.unused * -1e4).bfloat16().repeat(1, 2, 1, 1)), decode.expected)

    def test_counts_for_other_ranks_experts(self):
        """Tokens are counted for more experts than a rank has. https://github.com/sgl-project/sglang/pull/40705"""
        with fails("4 groups but 2 weights"):
            experts(counted=4)

    def test_counts_twin(self):
        experts(counted=2)

    def test_product_in_a_graph_with_internal_formats(self, internal_formats):
        """A graph captures a product in a private format. https://github.com/modelscope/ms-swift/issues/6684"""
        x, weight = torch_npu.npu_format_cast(rand(32, 32), NZ), torch_npu.npu_format_cast(rand(32, 32), NZ)
        with fails("Cannot run aclop operators"):
            capture(lambda: x @ weight)

    def test_product_in_a_graph_twin(self):
        x = rand(32, 32)
        close(capture(lambda: x @ x), x.cpu().float() @ x.cpu().float(), 0.1)

    def test_nonzero_in_a_graph(self):
        """A captured sampler calls `nonzero`. https://github.com/vllm-project/vllm-omni/pull/7546"""
        x = torch.tensor([0, 1], device="npu")
        with fails("being captured"):
            capture(x.nonzero)

    def test_nonzero_twin(self):
        assert torch.tensor([0, 1], device="npu").nonzero().tolist() == [[1]]

    def test_upload_by_another_thread_during_a_capture(self):
        """A second thread uploads on its own stream. https://github.com/xLLM-AI/xllm/pull/604"""
        x, side = torch.ones(4, device="npu"), torch.npu.Stream()

        def upload():
            with torch.npu.stream(side):
                x.copy_(torch.zeros(4))

        with ThreadPoolExecutor(1) as pool, fails("107030"):
            capture(lambda: pool.submit(upload).result())


class Test310P:
    @pytest.fixture(autouse=True)
    def _prebuilt_kernels(self):
        torch.npu.set_compile_mode(jit_compile=False)

    def test_isneginf(self):
        """A sampler looks for hidden logits. https://github.com/vllm-project/vllm-ascend/issues/6082"""
        # aclnn_isneginf.cpp now has a list of dtypes for this chip.
        assert torch.tensor([0, -torch.inf]).npu().isneginf().tolist() == [False, True]

    def test_waiting_in_a_graph(self):
        """A barrier waits for the captured stream. https://github.com/vllm-project/vllm-ascend/pull/14566"""
        with fails("being captured"):
            capture(lambda: torch.npu.current_stream().synchronize())

    def test_waiting_twin(self):
        x = torch.ones(2, device="npu")
        torch.npu.current_stream().synchronize()
        assert capture(lambda: x + 1).tolist() == [2, 2]


class Test950:
    def test_stft(self):
        """A vocoder takes a spectrogram. https://github.com/vllm-project/vllm-omni/pull/7361"""
        # acl_stft.cpp and stft_def.cpp now name this chip.
        wave, window = torch.randn(1, 256), torch.hann_window(16)
        got = torch.stft(wave.npu(), 16, 4, window=window.npu(), return_complex=True)
        torch.testing.assert_close(got.cpu(), torch.stft(wave, 16, 4, window=window, return_complex=True))

    def test_stft_twin(self):
        parts = torch.view_as_real(
            torch.stft(torch.randn(256), 16, window=torch.hann_window(16), return_complex=True)
        )
        close(parts.npu().square().sum(-1), parts.square().sum(-1), 1e-4)


class TestRanks:
    """Two ranks on an A2. A failure ends its group, so each test has its own."""

    @pytest.fixture(scope="class")
    @classmethod
    def world(cls):
        torch.npu.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("hccl")
        yield
        dist.destroy_process_group()

    @pytest.fixture
    def group(self, world):
        yield dist.new_group(timeout=datetime.timedelta(seconds=60))
        with contextlib.suppress(RuntimeError):  # Each of the failed group's streams reports once.
            torch.npu.synchronize()
        dist.barrier()

    def test_gather(self, group):
        """Rank 0 gathers. https://github.com/sgl-project/sgl-kernel-npu/issues/669"""
        # The vendor's distributed_c10d.py replaces it with an all-gather.
        rank = dist.get_rank()
        parts = [torch.empty(1, device="npu") for _ in range(2)] if rank == 0 else None
        dist.gather(torch.full((1,), rank + 1.0, device="npu"), parts, 0, group)
        assert rank == 1 or torch.cat(parts).tolist() == [1, 2]

    def test_metric_whose_dtype_depends_on_the_rank(self, group):
        """One rank reduces a float and the other an integer. https://github.com/vllm-project/speculators/pull/1116"""
        with fails("ranks disagree"):
            dist.reduce(torch.tensor([1.0, 0][dist.get_rank()], device="npu"), 0, group=group)

    def test_gathering_a_strided_tensor(self, group):
        """A slice of columns is gathered. https://github.com/vllm-project/vllm-ascend/issues/6799"""
        with fails("ERR02002"):
            dist.all_gather_into_tensor(rand(8, 4), rand(4, 8)[:, :4], group)

    def test_sending_a_transposed_weight(self, group):
        """Ranks exchange transposed experts. https://github.com/sgl-project/sglang/pull/32001"""
        with fails("ERR02002"):
            swap(rand(4, 8).t(), rand(8, 4), group)

    def test_sending_a_slice_in_a_private_format(self, group, internal_formats):
        """Ranks exchange one expert of an NZ weight. https://github.com/sgl-project/sglang/pull/29424"""
        weights = torch_npu.npu_format_cast(rand(3, 32, 32), NZ)
        with fails("format"):
            swap(weights[1], weights[2], group)

    def test_both_stages_send_first(self, group):
        """Two pipeline stages send before either receives. https://github.com/sgl-project/sglang/pull/38249"""
        peer = 1 - dist.get_rank()
        with fails("Cards would hang"):
            sending = dist.isend(rand(1024, 1024), peer, group)
            dist.recv(rand(1024, 1024), peer, group)
            sending.wait()

    def test_twins_of_the_ranks(self, group):
        rank, parts = dist.get_rank(), [torch.empty(1, device="npu") for _ in range(2)]
        dist.all_gather(parts, torch.full((1,), float(rank), device="npu"), group)
        assert torch.cat(parts).tolist() == [0, 1]

        metric = torch.tensor(rank + 1, dtype=torch.float32, device="npu")
        dist.reduce(metric, 0, group=group)
        assert rank == 1 or metric.item() == 3

        weights = torch.full((3, 4, 8), float(rank), device="npu")
        swap(weights[1].t().contiguous(), weights[2].view(8, 4), group)
        assert weights[2].eq(1 - rank).all()
