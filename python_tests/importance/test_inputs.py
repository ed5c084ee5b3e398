import dataclasses
import functools
from collections import UserDict, defaultdict, namedtuple

import numpy as np
import pytest
import torch
from torch import nn

from fastmine.importance.model_inputs import count_rows, run_model, take_rows
from fastmine.importance.nested import leaves, map_leaves

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Batch:
    rows: object
    task: str = "query"


def test_mapping_the_leaves_keeps_every_container_and_the_original():
    def nest(a, b, c, d):
        return Pair(UserDict(a=a), [defaultdict(list, b=b), Batch((c,), d)])

    value = nest(1, 2, 3, 4)
    mapped = map_leaves(lambda leaf: -leaf, value)
    assert repr(mapped) == repr(nest(-1, -2, -3, -4))
    assert leaves(value) == [1, 2, 3, 4]
    assert leaves(value, lists=False) == [1, value.right]


@pytest.mark.parametrize("rows", [[4], [3, 0]])
def test_rows_are_counted_and_taken_at_any_depth_and_settings_are_shared(rows):
    x, scale = torch.arange(10).view(5, 2), torch.tensor(2.0)
    inputs = ({"ids": x, "scale": scale}, {"deep": Batch(x.numpy()), "texts": list("abcde")}, None)
    assert count_rows(inputs) == 5
    first, second, third = take_rows(inputs, torch.tensor(rows))
    assert torch.equal(first["ids"], x[rows]) and first["scale"] is scale
    assert np.array_equal(second["deep"].rows, x.numpy()[rows]) and second["deep"].task == "query"
    assert second["texts"] == ["abcde"[row] for row in rows] and third is None


def test_list_that_may_be_a_data_loaders_batch_is_refused():
    x = torch.zeros(8, 3)
    for ambiguous in ([x, x], ([{"ids": x}, {"ids": x}],)):
        with pytest.raises(ValueError, match=r"torch\.stack for samples, and a tuple for parts"):
            count_rows(ambiguous)
    assert count_rows([x, x[:5]]) == count_rows(([x, x], torch.zeros(2))) == count_rows([1, 2]) == 2


def test_tuple_that_may_have_a_value_for_each_sample_is_refused():
    with pytest.raises(ValueError, match=r"inputs\[1\] is a tuple of 3 plain values"):
        count_rows((torch.zeros(3), ("a", "b", "c")))
    assert count_rows((torch.zeros(3), (224, 224), "a", "b", "c")) == 3


def test_part_that_cannot_be_cut_is_named():
    with pytest.raises(ValueError, match=r"inputs\[0\]\['a'\] has 3 and inputs\[1\] has 2"):
        count_rows(({"a": torch.zeros(3)}, torch.zeros(2)))
    with pytest.raises(TypeError, match=r"inputs\['a'\] must have a row per sample.* not object"):
        count_rows({"a": object()})
    for empty in ("text", {}, torch.zeros(0, 2)):
        with pytest.raises(ValueError, match="inputs has no rows"):
            count_rows(empty)


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_mapping_is_the_keywords_unless_the_model_needs_it_whole():
    x = torch.zeros(2)
    assert run_model(nn.Identity(), {"input": x}) is x
    assert run_model(nn.Identity(), {"ids": x})["ids"] is x
    for wrap in (nn.DataParallel, functools.partial(torch.compile, backend="eager")):
        assert run_model(wrap(nn.Identity()), {"ids": x})["ids"] is x
    assert torch.equal(run_model(torch.jit.trace(nn.ReLU(), x), {"input": x}), x)
