"""Collectives on NumPy's arrays, and on CuPy's if there is a GPU."""

import gc
import os
import threading

import numpy
import pytest

import hocket

SHIFT = "collective shift(by = 1): input[1] -> output[1] { output[rotate(all, by)] = input }"


def numbers(rank, shape=(6, 2), dtype="float32"):
    return (numpy.arange(numpy.prod(shape)).reshape(shape) + 20 * rank).astype(dtype)


@pytest.mark.parametrize("dtype", ["int8", "uint32", "int64", "float16", "float64"])
def test_standard_collectives(dtype):
    inputs = numpy.stack([numbers(rank, dtype=dtype) for rank in range(3)])
    total = inputs.sum(0, dtype=dtype)

    def work(communicator):
        rank = communicator.rank
        own, part = inputs[rank], slice(2 * rank, 2 * rank + 2)
        expected = {
            "allreduce": total,
            "allgather": numpy.concatenate(inputs),
            "reduce_scatter": total[part],
            "alltoall": numpy.concatenate(inputs[:, part]),
            "broadcast": inputs[1],
            "reduce": total * (rank == 1),
            "gather": numpy.concatenate(inputs) * (rank == 1),
            "scatter": inputs[1][part],
        }
        for name, result in expected.items():
            numpy.testing.assert_array_equal(
                communicator.run(name, own, root=1), result, strict=True
            )
        numpy.testing.assert_array_equal(
            communicator.run("allreduce_ring", own, op="max"), inputs[2]
        )
        communicator.barrier()

    hocket.on_each_rank(3, work)


def test_an_edited_algorithm_replaces_nothing():
    first, edited = hocket.parse(SHIFT), hocket.parse(SHIFT.replace("by = 1", "by = 2"))

    def work(communicator):
        own = numpy.array(communicator.rank)
        return [int(communicator.run(it, own)) for it in (first, edited, first.set(by=3), first)]

    assert hocket.on_each_rank(4, work, nodes=2)[0] == [3, 2, 1, 3]


def test_registered_arrays_outlive_their_communicator():
    def work(communicator):
        communicator.empty(1000)
        array = communicator.empty((6, 2), "int32")
        array[:] = numbers(communicator.rank)
        assert communicator.run("allreduce", array, array) is array
        return array

    results = hocket.on_each_rank(2, work)
    gc.collect()
    numpy.testing.assert_array_equal(results[1], numbers(0) + numbers(1))


def test_registered_arrays_are_addressed_directly():
    def work(communicator):
        # Plain arrays may lie anywhere, but registered ones must be at the same offset.
        part = communicator.empty(64)[communicator.rank :][:32]
        communicator.run("allreduce", part, part)

    with pytest.raises(hocket.CommunicatorError):
        hocket.on_each_rank(2, work, timeout=5)


def test_nothing_leaks():
    def use():
        hocket.on_each_rank(2, lambda it: [it.empty(100).shape for _ in range(5)])
        gc.collect()
        with open("/proc/self/maps") as maps:
            return len(os.listdir("/proc/self/fd")), sum("memfd" in line for line in maps)

    before = use()
    assert all(now <= then + 1 for now, then in zip([use() for _ in range(5)][-1], before))


def test_bad_arguments_are_exceptions_and_do_no_harm():
    good, frozen = numbers(0), numbers(0)
    frozen.flags.writeable = False
    misaligned = numpy.zeros(49, "uint8")[1:].view("float32")
    flat = numpy.zeros(13, "float32")
    cases = [
        (["allreduce", good.T], {}, "not contiguous"),
        (["allreduce", good[::-1]], {}, "not contiguous"),
        (["allreduce", good.astype("int16")], {}, "holds int16"),
        (["allreduce", good.astype("complex64")], {}, "holds complex64"),
        (["allreduce", good.astype(">f4")], {}, "cannot be shared"),
        (["allreduce", good.astype(object)], {}, "cannot be shared"),
        (["allreduce", misaligned], {}, "not aligned"),
        (["allreduce", good, frozen], {}, "read-?only"),
        (["allreduce", good, good.astype("int32")], {}, "different types"),
        (["allreduce", flat[1:], flat[:-1]], {}, "overlap"),
        (["allgather", good, good.copy()], {}, "the buffers have 12 and 12"),
        (["reduce_scatter", good[:5]], {}, "cannot be 5 long"),
        (["broadcast", good], {"root": 2}, "root"),
        (["broadcast", good, good], {"root": -1}, "root"),
        (["allreduce", good], {"op": "median"}, "no operator"),
        (["allreduce_rnig", good], {}, "no algorithm named"),
    ]

    def work(communicator):
        for arguments, keywords, cause in cases:
            with pytest.raises(hocket.UsageError, match=cause):
                communicator.run(*arguments, **keywords)
        with pytest.raises(TypeError, match="list"):
            communicator.run("allreduce", [1.0])
        assert communicator.run("allreduce", good[:0]).shape == (0, 2)
        numpy.testing.assert_array_equal(communicator.run("allreduce", good), 2 * good)
        return communicator

    closed, _ = hocket.on_each_rank(2, work)
    with pytest.raises(hocket.UsageError, match="closed"):
        closed.run("allreduce", good)
    for device, rank, cause in [("tpu", 0, "device"), ("cpu", 1, "rank"), ("cpu", -1, "-1")]:
        with pytest.raises(hocket.UsageError, match=cause):
            hocket.Communicator(hocket.unique_id("lo"), rank, 1, device)


def test_one_ranks_exception_stops_the_others():
    def work(communicator):
        if communicator.rank == 2:
            raise KeyError("mine")
        communicator.run("allreduce", numbers(0))

    with pytest.raises(KeyError, match="mine"):
        hocket.on_each_rank(3, work)
    assert threading.active_count() == 1


def test_cupy():
    cupy = pytest.importorskip("cupy")

    def work(communicator):
        with cupy.cuda.Stream(non_blocking=True) as stream:
            own = cupy.asarray(numbers(communicator.rank))
            window = communicator.empty(own.shape)
            stream.synchronize()
            with pytest.raises(hocket.UsageError, match="is on cpu"):
                communicator.run("allreduce", numbers(0))
            communicator.run("allreduce", own, window, stream=stream.ptr)
            return window.get()

    for result in hocket.on_each_rank(2, work, "cuda:0", timeout=20):
        numpy.testing.assert_array_equal(result, numbers(0) + numbers(1))
