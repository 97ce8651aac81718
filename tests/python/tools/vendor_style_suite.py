"""Tests as a program writes them with torch_npu.testing. test_testing.py runs them in their own process."""

import json
import math
import tempfile
import types
import unittest
import warnings
from collections import OrderedDict
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

import torch_npu
from torch_npu.testing import common_distributed, common_methods_invocations, common_utils, decorator
from torch_npu.testing.testcase import TestCase, run_tests


def on_npu(*values, dtype=None):
    return torch.tensor(values, dtype=dtype, device="npu")


class Comparisons(TestCase):
    def fails(self, words, check, *args, **kwargs):
        self.assertRaisesRegex(AssertionError, words, check, *args, **kwargs)

    def test_a_share_of_the_elements_may_miss_a_relative_tolerance(self):
        right = np.full(20000, 100, np.float32)
        wrong = right * np.float32(1.00005)
        wrong[:2] = 0
        self.assertRtolEqual(right, wrong)
        wrong[2] = 0
        self.fails("3 of 20000 .* : why", self.assertRtolEqual, right, wrong, message="why")
        self.assertRtolEqual([on_npu(1e-6), 2], [on_npu(5e-6).cpu(), 2])
        self.assertRtolEqual(on_npu(1, math.nan), [1, math.nan])
        self.assertRtolEqual(on_npu(1.0).half(), on_npu(1.001), auto_trans_dtype=True, prec=0.01)
        for words, x, y in [
            ("NaN", on_npu(math.nan), on_npu(0.0)),
            ("shape", on_npu(1, 1), on_npu(1)),
            ("dtype", on_npu(1), on_npu(1.0)),
            ("result", on_npu(True), on_npu(False)),
            ("result", on_npu(1.0).half(), on_npu(1.01).half()),
            ("result", on_npu(1.0).bfloat16(), on_npu(1.01).bfloat16()),
        ]:
            self.fails(words, self.assertRtolEqual, x, y)

    def test_equality_has_an_absolute_tolerance_and_enters_containers(self):
        self.assertEqual(
            {"a": [on_npu(1.0, math.nan), "b"]}, {"a": (torch.tensor([1 + 1e-6, math.nan]), "b")}
        )
        self.assertEqual(on_npu(math.inf), on_npu(math.inf), allow_inf=True)
        self.assertEqual(on_npu(3), 3.4, 0.5)
        self.assertAlmostEqual(1.0, 1.001, places=2)
        self.assertTensorsSlowEqual(on_npu(1.0), on_npu(1.1), 0.2)
        for x, y in [
            (on_npu(1.0), on_npu(1.001)),
            (on_npu(2**60), on_npu(2**60 + 1)),
            (on_npu(math.inf), on_npu(math.inf)),
            (on_npu(math.nan), on_npu(0.0)),
            ([1, 2], [1]),
            ({"a": 1}, {"b": 1}),
            (OrderedDict(a=1, b=1), OrderedDict(b=1, a=1)),
            ("a", "b"),
            (None, on_npu(0).cpu().numpy().shape),
        ]:
            self.fails(": why", self.assertEqual, x, y, "why")
        self.fails("dtype", self.assertEqual, on_npu(1), on_npu(1.0), exact_dtype=True)
        self.assertNotEqual(on_npu(1.0), on_npu(1.1))
        self.fails("less than", self.assertNotEqual, on_npu(1.0), on_npu(1.0))
        self.fails("1 == 1", self.assertNotEqual, 1, 1)
        self.assertObjectIn(self, [1, self])
        self.fails("not found", self.assertObjectIn, [], [[]])

    def test_sparse_tensors(self):
        tensor, indices, values = self.genSparseTensor([4, 5, 2], 2, 6, True, "npu")
        self.assertEqual([indices.shape, values.shape], [(2, 12), (12, 2)])
        dense = torch.zeros(4, 5, 2).index_put(tuple(indices.cpu()), values.cpu(), accumulate=True)
        self.assertEqual(self.safeToDense(tensor), dense)
        self.assertEqual(self.safeCoalesce(tensor), tensor)
        self.fails("differ", self.assertEqual, tensor, tensor.cpu() * 2)

    def test_warnings(self):
        def warn():
            warnings.warn("old", FutureWarning, stacklevel=1)

        self.assertWarns(warn)
        self.assertNotWarn(int)
        self.fails("did not warn", self.assertWarns, int)
        self.fails("warned", self.assertNotWarn, warn)
        with self.maybeWarnsRegex(FutureWarning, "old"):
            warn()
        with self.assertRaises(AssertionError), self.maybeWarnsRegex(UserWarning):
            warn()

    def test_expected_files(self):
        with (
            tempfile.TemporaryDirectory() as folder,
            mock.patch.dict(globals(), __file__=f"{folder}/suite.py"),
        ):
            Path(folder, "expect").mkdir()
            Path(folder, "expect/Comparisons.test_expected_files-a.expect").write_text("division by zero")
            self.assertExpectedRaises(ZeroDivisionError, lambda n: 1 / n, 0, subname="a")
            self.assertExpectedStripMangled("division by__torch__.___torch_mangle_7 zero", "a")
            self.fails("differs|!=", self.assertExpectedStripMangled, "another", "a")

    def test_each_test_starts_seeded_on_its_device(self):
        self.assertEqual([torch.initial_seed(), self.npu_device], [666, "npu:1"])
        self.assertEqual(torch.npu.current_device(), 1)


class Helpers(TestCase):
    def test_inputs_are_the_same_on_both_sides(self):
        np.random.seed(1)
        on_cpu, moved = common_utils.create_common_tensor([np.float16, 0, (3, 4)], 1, 2)
        np.random.seed(1)
        self.assertEqual(moved, torch.tensor(np.random.uniform(1, 2, (3, 4))).half(), 0)
        self.assertEqual(on_cpu, moved, 0)
        self.assertEqual(
            [str(moved.device), torch_npu.get_npu_format(moved)], [common_utils.get_npu_device(), 0]
        )
        on_cpu, moved = common_utils.create_dtype_tensor(
            [99], torch.int64, min_value=-1, max_value=1, no_zero=True
        )
        self.assertEqual([moved.dtype, set(moved.tolist()), on_cpu], [torch.int32, {-1, 1}, moved])
        self.assertEqual(
            [self.assertRtolEqual(*pair) for pair in common_utils.test_2args_broadcast(torch.mul)], [None] * 2
        )
        self.assertEqual(common_utils.set_npu_device(), "npu:1")

    def test_small_helpers(self):
        with common_utils.freeze_rng_state():
            first = torch.rand(2)
        self.assertEqual(first, torch.rand(2))
        self.assertEqual(list(common_utils.iter_indices(torch.ones(2, 1))), [(0, 0), (1, 0)])
        self.assertTrue(common_utils.is_iterable("a") and not common_utils.is_iterable(1))
        start, end = (torch.npu.Event(enable_timing=True) for _ in range(2))
        start.record()
        torch.npu._sleep(int(3 * common_utils.get_cycles_per_ms()))
        end.record()
        self.assertGreaterEqual(start.elapsed_time(end), 3)
        with torch.autograd.profiler.profile() as profile:
            on_npu(1.0).sin()
        self.assertTrue(common_utils.check_operators_in_prof(["aten::sin"], profile, ["aten::cos"]))
        self.assertFalse(common_utils.check_operators_in_prof([], profile, ["aten::sin"]))

    def test_baselines_are_kept(self):
        with tempfile.TemporaryDirectory() as folder:
            baseline = common_utils.Baseline(f"{folder}/times.json")
            baseline.set_baseline("a", 1)
            baseline.save_baseline()
            self.assertEqual(common_utils.Baseline(f"{folder}/times.json").get_baseline("a"), 1)
            baseline.set_baseline("b", 2)
            with mock.patch.multiple(common_utils, PERF_TEST_ENABLE=True, PerfBaseline=baseline):
                common_utils.dump_baseline()
            self.assertEqual(json.loads(Path(folder, "times.json").read_text()), {"a": 1, "b": 2})

    def test_what_is_skipped(self):
        for decorate, runs in [
            (common_utils.SupportedDevices(["Ascend910B"]), True),
            (common_utils.SupportedDevices(["Ascend910_93", "Ascend950"]), False),
            (common_utils.SkipIfNotGteCANNVersion("8.1.RC1"), True),
            (common_utils.SkipIfNotGteCANNVersion("99.0.0"), False),
            (common_utils.SkipIfNoLapack(), torch._C.has_lapack),
            (common_utils.SkipIfNotRegistered()("an old operator"), False),
            (common_distributed.skipIfUnsupportMultiNPU(2), True),
            (common_distributed.skipIfUnsupportMultiNPU(3), False),
        ]:
            test = decorate(lambda _: "ran")
            self.assertEqual(test(self), "ran") if runs else self.assertRaises(unittest.SkipTest, test, self)
        self.assertIsInstance(common_distributed.TEST_SKIPS["multi-npu-2"], common_distributed.TestSkip)

    def test_a_test_gets_its_group(self):
        seen = []
        with tempfile.TemporaryDirectory() as folder:
            case = types.SimpleNamespace(
                world_size=1, rank=0, file_name=f"{folder}/store", destroy_pg=dist.destroy_process_group
            )
            common_distributed.with_comms(lambda _: seen.append(dist.get_backend()))(case)
        self.assertEqual([seen, dist.is_initialized()], [["hccl"], False])
        self.assertRaisesRegex(RuntimeError, "3 ranks", common_distributed.init_pg, "hccl", 3)
        common_utils.set_npu_device()

    def test_one_test_for_each_dtype_and_format(self):
        @decorator.instantiate_tests
        class Cases:
            @decorator.Dtypes(torch.half, torch.int)
            @decorator.Formats(2)
            def test_it(self, device, in_dtype, npu_format):
                return device, in_dtype, npu_format

        self.assertEqual(
            [name for name in vars(Cases) if "test" in name], ["test_it_float16_2", "test_it_int32_2"]
        )
        self.assertEqual(Cases().test_it_int32_2(), ("npu", torch.int, 2))
        self.assertEqual(decorator.feed_data(divmod, "test_two", 2)(7), (3, 1))

    def test_one_test_for_each_operator(self):
        sine = types.SimpleNamespace(
            name="sin", dtypesIfNPU=[torch.half, torch.float], formats=[0], get_decorators=lambda *_: []
        )

        @decorator.instantiate_ops_tests([sine])
        class Cases:
            def test_it(self, op, dtype, npu_format):
                return op.name, dtype, npu_format

        self.assertEqual(Cases().test_it_sin_float16_0(), ("sin", torch.half, 0))
        self.assertEqual(
            decorator.gen_op_input("test_variant_consistency_eager", int, sine)["dtype"], {torch.float}
        )
        sine.get_decorators = lambda *_: [unittest.skip("not this one")]
        decorator.gen_ops_testcase(Cases, max, "sin", ["dtype"], [torch.int], sine)
        self.assertRaises(unittest.SkipTest, Cases().max_sin_int32)

    def test_samples_for_the_operator_database(self):
        arguments = types.SimpleNamespace(name="median"), "npu", torch.float, False
        samples = list(common_methods_invocations.sample_inputs_median_custom(*arguments))
        self.assertTrue(samples[0].input.shape == (2, 0) and len(samples) > 2 and samples[-1].input.is_npu)
        for sample in common_methods_invocations.sample_inputs_normal_tensor_second(*arguments):
            self.assertEqual(torch.normal(sample.input, *sample.args).shape, sample.input.shape)

    def test_pytorchs_device_tests_run_on_npu_alone(self):
        from torch.testing._internal import common_device_type

        class OnDevices(common_device_type.TestCase):
            @common_device_type.onlyCUDA
            def test_it(self, device):
                self.assertTrue(device.startswith("npu"))

        scope = {"OnDevices": OnDevices}
        common_device_type.instantiate_device_type_tests(OnDevices, scope)
        [made] = scope.values()
        result = unittest.TestResult()
        unittest.defaultTestLoader.loadTestsFromTestCase(made).run(result)
        self.assertEqual([result.testsRun, result.skipped, result.errors, result.failures], [1, [], [], []])


if __name__ == "__main__":
    run_tests()
