"""Batches and comparisons that the Triton back end's own tests share."""

import operator
from dataclasses import replace

import numpy as np
import torch

from fastmine.backends import reference
from fastmine.backends.protocol import Batch, Request
from fastmine.ops.dispatch import load
from python_tests.cases import assert_near

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def toward_zero(values):
    rounded = values.astype(np.float32)
    return np.where(abs(rounded) > abs(values), np.nextafter(rounded, np.float32(0)), rounded)


def float16_dot(x, y, total):
    return toward_zero(total + x.astype(np.float64) @ y.astype(np.float64))


def emulate_matrix_products():
    """Makes the interpreter truncate as tensor cores do, and round alike all over a tile.

    Its own products are NumPy's, which add in one order near a tile's edge and in another inside.
    """
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    def dot(builder, x, y, total, *precision):
        if x.data.dtype == np.float16:
            result = float16_dot(x.data, y.data, total.data)
        else:
            result = total.data + np.einsum("ik,kj->ij", x.data, np.ascontiguousarray(y.data))
        return TensorHandle(result, total.dtype.scalar)

    InterpreterBuilder.create_dot = dot


def speed_up_interpreter():
    """Drops three things that take most of its time and change nothing.

    It patches all of `tl` again at every inner call, computes overflow checks that it ignores, and
    works out the same few types and shapes again for every value.
    """
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    run, call, patched = InterpretedFunction.run, InterpretedFunction.__call__, set()

    def launch(function, *arguments, **options):
        patched.clear()
        return run(function, *arguments, **options)

    def inner_call(function, *arguments, **options):
        if (package := function.fn.__module__.partition(".")[0]) in patched:
            return function.rewrite()(*arguments, **options)
        patched.add(package)
        return call(function, *arguments, **options)

    InterpretedFunction.run, InterpretedFunction.__call__ = launch, inner_call
    remember_types()


def remember_types():
    import triton.language as tl
    from triton.runtime import interpreter

    known = {}

    def initialise_once(kind, key_of):
        initialise = kind.__init__

        def from_the_first(self, *arguments):
            if (key := (kind, *key_of(*arguments))) in known:
                vars(self).update(known[key])
            else:
                initialise(self, *arguments)
                known[key] = dict(vars(self))

        return from_the_first

    def new_tensor(self, handle, type):
        like_the_first(self, None, type)
        self.handle = handle

    def numpy_type(type, look_up=interpreter._get_np_dtype):
        if type.name not in known:
            known[type.name] = look_up(type)
        return known[type.name]

    like_the_first = initialise_once(tl.tensor, lambda _, type: [type.name])
    tl.block_type.__init__ = initialise_once(
        tl.block_type, lambda element, shape: [element.name, *map(operator.index, shape)]
    )
    tl.tensor.__init__, interpreter._get_np_dtype = new_tensor, numpy_type


def moved(batch):
    return Batch(*(part.to(DEVICE) if torch.is_tensor(part) else part for part in batch))


def grid_batch(rows, classes, refs=None):
    """Small integers, so that there are many ties and each must be broken as the reference does."""
    batch = Batch(torch.randint(-2, 3, (rows, 4)).float(), labels=torch.randint(classes, (rows,)))
    if refs is None:
        return batch
    others = grid_batch(refs, classes)
    own = torch.randint(-1, refs, (rows,))
    return batch._replace(refs=others.rows, ref_labels=others.labels, self_indices=own)


def hinge_sums(batch, rule, weights=None):
    weights = None if weights is None else weights.to(DEVICE)
    request = Request(True, batch.refs is not None, True, weights)
    return load("triton").hinge_sums(moved(batch), rule, request)


def assert_same_loss(batch, rule, weights=None):
    result = hinge_sums(batch, rule, weights)
    expected = reference.hinge_sums(
        batch, rule, Request(True, batch.refs is not None, True, weights)
    )
    assert result.counts.tolist() == expected.counts.tolist()
    torch.testing.assert_close(result.sums.cpu(), expected.sums, rtol=1e-5, atol=0)
    for part, expected_part in zip(
        result.tensors().values(), expected.tensors().values(), strict=True
    ):
        assert_near(part, expected_part, 1e-9 if batch.rows.dtype is torch.float64 else 3e-6)
    return result
