import pytest
import torch

from fastmine import models
from fastmine.models.layers import L2Pool, Maxout, ResponseNorm


def measure(make):
    """Parameters, multiply-adds and each layer's output shape, without allocating anything."""
    with torch.device("meta"):
        model = make()
        x = torch.empty(2, 3, model.image_size, model.image_size)
    work, shapes = [], {}
    for layer in model.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Linear):
            layer.register_forward_hook(
                lambda layer, _, out: work.append(out[0].numel() * layer.weight[0].numel())
            )
    for name, layer in model.named_children():
        x = layer(x)
        shapes[name] = tuple(x.shape[1:])
    return sum(p.numel() for p in model.parameters()), sum(work), shapes


def test_nn1_is_the_papers_table_1():
    parameters, work, shapes = measure(models.NN1)
    assert (parameters, work) == (140_025_664, 1_605_944_064)
    assert [shapes[name] for name in ("conv1", "pool4", "fc1", "l2")] == [
        (64, 110, 110),
        (256, 7, 7),
        (4096,),
        (128,),
    ]


def test_nn2_is_the_papers_table_2():
    parameters, work, shapes = measure(models.NN2)
    assert (parameters, work) == (7_456_304, 1_596_530_688)
    assert [shapes[f"inception{name}"] for name in ("3b", "3c", "4e", "5b")] == [
        (320, 28, 28),
        (640, 14, 14),
        (1024, 7, 7),
        (1024, 7, 7),
    ]


def test_nn3_and_nn4_are_nn2_on_smaller_images():
    parameters, work, _ = measure(models.NN3)
    assert (parameters, round(work / 1e6)) == (7_456_304, 815)
    assert round(measure(models.NN4)[1] / 1e6) == 289


@pytest.mark.parametrize("batch_norm", [False, True])
def test_signal_and_gradient_cross_a_fresh_network(batch_norm):
    model = models.NN2(batch_norm=batch_norm)
    x = torch.randn(4, 3, 40, 40)
    assert 0.1 < model[:-2](x).std() < 10
    embeddings = model(x)
    torch.testing.assert_close(embeddings.norm(dim=1), torch.ones(4))
    (embeddings[0] @ embeddings[1]).backward()
    assert all(0 < p.grad.norm() < 1e3 for p in model.parameters())


def test_l2_pool_is_the_windows_norm_with_no_gradient_at_zero():
    x = torch.zeros(1, 1, 1, 6)
    x[..., :2] = torch.tensor([3.0, 4.0])
    pooled = L2Pool()(x.requires_grad_())
    torch.testing.assert_close(pooled.flatten(), torch.tensor([5.0, 5, 4, 0, 0, 0]))
    pooled.sum().backward()
    torch.testing.assert_close(x.grad.flatten(), torch.tensor([1.2, 2.6, 0, 0, 0, 0]))


def test_our_own_layers_export_to_onnx_unchanged():
    from onnx.reference import ReferenceEvaluator

    model, x = torch.nn.Sequential(L2Pool(), ResponseNorm()).eval(), torch.randn(1, 6, 4, 4).relu()
    exported = torch.onnx.export(model, (x,), input_names=["x"], optimize=False, verbose=False)
    (found,) = ReferenceEvaluator(exported.model_proto).run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), model(x))


def test_response_norm_is_torchs():
    x = (300 * torch.randn(2, 9, 3, 4)).double().requires_grad_()
    results = [layer(x) for layer in (ResponseNorm(), torch.nn.LocalResponseNorm(5))]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), x) for y in results))


def test_maxout_takes_the_larger_of_each_pair():
    assert Maxout()(torch.tensor([[1.0, -2, -4, -3]])).tolist() == [[1, -3]]


def test_small_models_embed_and_classify():
    images = torch.randn(3, 1, 28, 28)
    torch.testing.assert_close(models.SmallCNN()(images).norm(dim=1), torch.ones(3))
    assert models.SmallCNN(10, normalize=False, batch_norm=True)(images).shape == (3, 10)
    assert models.SiameseMLP()(images).shape == (3, 400)
