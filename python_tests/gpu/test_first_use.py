"""The check on first use, and `python -m fastmine.check`, with faults planted in the back ends."""

import types
import warnings

import pytest
import torch

import fastmine
from fastmine.backends import cpu, cuda, reference
from fastmine.backends.protocol import Backend, Batch, Job, PairRule, Pick, TripletRule
from fastmine.check import __main__ as check
from fastmine.check import agreement
from fastmine.ops import dispatch, first_use, probes
from python_tests.gpu.shim.plugin import shimmed

CPU = torch.device("cpu")
HARD = agreement.KINDS["batch-hard loss"]


@pytest.fixture
def calls(monkeypatch):
    """Checks CUDA, on the shim, as if the CPU were a GPU. Lists the sizes that it is given."""
    monkeypatch.setattr(first_use, "UNPROVEN", {("cuda", "cpu")})
    monkeypatch.setattr(first_use, "_faults", {})
    sizes, real = [], cuda.hinge_sums

    def hinge_sums(batch, *rest):
        sizes.append(len(batch.rows))
        return real(batch, *rest)

    monkeypatch.setattr(cuda, "hinge_sums", hinge_sums)
    with shimmed(), warnings.catch_warnings():
        warnings.simplefilter("error")
        yield sizes


def step(backend="cuda", **options):
    x = torch.arange(24.0).sin().view(8, 3).requires_grad_()
    loss = fastmine.triplet_loss(x, [0, 1] * 4, backend=backend, **options)
    return loss, *torch.autograd.grad(loss, x)


def plant(monkeypatch, spoil):
    real = cuda.hinge_sums
    monkeypatch.setattr(cuda, "hinge_sums", lambda *arguments: spoil(real(*arguments)))


def wrong_last_column(result):
    if result.grad is not None:
        result.grad[-1, -1] *= -1
    return result


def failed_launch(result):
    raise RuntimeError("CUDA: no kernel image")


def test_each_kind_is_checked_once_whatever_its_margin(calls):
    step()
    assert len(calls) > 1 and calls.count(8) == 1
    calls.clear()
    step(), step(margin=0.37)
    assert calls == [8, 8]
    step(soft=True)
    assert len(calls) > 3


@pytest.mark.parametrize(
    "spoil,cause", [(wrong_last_column, "'grad' is wrong"), (failed_launch, "no kernel image")]
)
def test_a_planted_fault_is_named_once_and_the_cpu_serves(calls, monkeypatch, spoil, cause):
    plant(monkeypatch, spoil)
    with pytest.warns(UserWarning, match=f"cuda back end failed.*{cause}"):
        first = step()
    for results in (first, step()):
        assert all(map(torch.equal, results, step("cpu")))
    assert 8 not in calls


def test_running_out_of_memory_is_not_held_against_the_kernels(calls, monkeypatch):
    def out_of_memory(result):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch, pytest.raises(torch.OutOfMemoryError):
        plant(patch, out_of_memory)
        step()
    step()
    assert calls[-1] == 8


def test_a_capture_is_not_interrupted_and_the_check_comes_later(calls, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(first_use, "is_capturing", lambda device: True)
        step()
    assert calls == [8]
    step()
    assert len(calls) > 2


def test_the_callers_state_is_left_alone(calls, monkeypatch):
    modes = []
    plant(monkeypatch, lambda r: modes.append(torch.is_autocast_enabled("cpu")) or r)
    state = torch.get_rng_state()
    with torch.autocast("cpu"):
        step()
        assert torch.is_autocast_enabled("cpu") and torch.is_grad_enabled()
    assert torch.equal(torch.get_rng_state(), state)
    assert len(modes) > 1 and not any(modes[:-1])


@pytest.mark.parametrize(
    "rows,faulty,chosen",
    [
        (4096, [], "cuda"),
        (4096, ["cuda"], "triton"),
        (8192, [], "triton"),
        (8192, ["triton"], "cuda"),
        (4096, ["cuda", "triton"], "cpu"),
    ],
)
@pytest.mark.filterwarnings("ignore:fastmine copies")
def test_the_default_on_a_gpu(monkeypatch, rows, faulty, chosen):
    monkeypatch.setattr(
        dispatch, "refusal", lambda n, job: cuda.refusal(job) if n == "cuda" else None
    )
    monkeypatch.setattr(first_use, "fault", lambda name, *_: "wrong" if name in faulty else None)
    batch = Batch(torch.empty(rows, 128), labels=torch.arange(rows))
    with shimmed():
        choice = dispatch.choose(
            None, Job("hinge_sums", torch.device("cuda"), batch, TripletRule())
        )
    assert choice.backend is dispatch.load(chosen)


def test_every_primitive_has_a_probe():
    methods = {name for name, x in vars(Backend).items() if callable(x) and name[0] != "_"}
    assert methods - {"refusal", "distances_gradient"} == probes.PROBES.keys()


@pytest.mark.parametrize("primitive", [*probes.PROBES, "distances_gradient"])
def test_every_probe_notices_one_wrong_entry(primitive):
    def spoiled(*arguments):
        result = getattr(cpu, primitive)(*arguments)
        part = result[0] if isinstance(result, tuple) else result
        part.view(-1)[-1] += 0.01 * part.abs().max() if part.is_floating_point() else 1
        return result

    backend = types.SimpleNamespace(**vars(cpu) | {primitive: spoiled})
    kind = next(k for k in agreement.KINDS.values() if primitive.startswith(k.primitive))
    assert probes.disagreement(kind, cpu, CPU, cpu) is None
    assert "is wrong" in probes.disagreement(kind, backend, CPU, cpu)


@pytest.mark.parametrize("title", ["contrastive loss", "SupCon loss"])
def test_a_fault_that_only_constant_references_meet_is_noticed(title):
    kind = agreement.KINDS[title]._replace(refs=True)

    def spoiled(batch, rule, request):
        result = getattr(cpu, kind.primitive)(batch, rule, request)
        return result if request.ref_grad else wrong_last_column(result)

    backend = types.SimpleNamespace(**{kind.primitive: spoiled})
    assert probes.disagreement(kind, cpu, CPU, reference) is None
    assert probes.disagreement(kind, backend, CPU, cpu) == "its result 'grad' is wrong"


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "rule,changes",
    [
        (TripletRule(soft=True, swap=True), {"metric": "cosine", "label_axes": 2}),
        (TripletRule("band"), {"refs": True, "self_indices": True, "normalize": False}),
        (TripletRule("semihard"), {"metric": "euclidean"}),
        (TripletRule(negative=Pick(False, low=0.1, semihard=True)), {"metric": "dot"}),
        (TripletRule(), {"listed": True, "label_axes": 0}),
        (PairRule(power=1), {"listed": True, "label_axes": 0, "refs": True}),
    ],
)
def test_two_right_back_ends_agree_on_a_probe_that_costs_something(dtype, rule, changes):
    batch = probes.Probe(HARD._replace(dtype=dtype, **changes), CPU).batch()
    kind = probes.kind_of(Job("hinge_sums", CPU, batch, rule, request=HARD.request))
    assert kind._replace(rule=None) == HARD._replace(dtype=dtype, rule=None, **changes)
    assert probes.disagreement(kind, cpu, CPU, reference) is None
    assert dict(probes.PROBES["hinge_sums"](cpu, probes.Probe(kind, CPU)))["grad"].any()


@pytest.mark.parametrize("title", ["SupCon loss", "ArcFace loss"])
def test_a_new_temperature_needs_no_new_probe(title):
    kind = agreement.KINDS[title]
    batch = probes.Probe(kind, CPU).batch()
    for scale in (20.0, torch.tensor(250.0)):
        job = Job("softmax_sums", CPU, batch, kind.rule._replace(scale=scale), request=kind.request)
        assert probes.kind_of(job) == kind._replace(rule=kind.rule._replace(positive_scale=2.0))


def test_the_command_reports_agreement_times_and_a_planted_fault(monkeypatch, capsys):
    monkeypatch.setattr(dispatch.load("triton"), "refusal", lambda job: "it is switched off")
    monkeypatch.setattr(check.peers, "compiled", lambda loss: loss)
    monkeypatch.setattr("fastmine.check.timing._ROUND_SECONDS", 1e-4)
    with shimmed():
        assert check.main(["--device", "cpu", "--rows", "50"]) == 0
        report = capsys.readouterr().out
        assert report.count("agrees") == len(agreement.KINDS) + 4 + 3
        assert "triton back end cannot run: it is switched off" in report
        [times] = [line.split()[1:] for line in report.splitlines() if line.startswith("  hard")]
        assert len(times) == 3 and all(float(time) > 0 for time in times)

        plant(monkeypatch, wrong_last_column)
        assert check.main(["--device", "cpu", "--rows", "0", "--require", "triton"]) == 1
    report = capsys.readouterr().out
    assert "FAILED: its result 'grad' is wrong" in report and "FAILED cuda, triton" in report
