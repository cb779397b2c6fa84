"""A step is at full precision, and leaves the user's settings exactly as they were."""

import contextlib
import threading

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import samestep as ss
from samestep.engine import tf32
from tests.support import assert_agree, assert_identical, parameters, take_steps

pytestmark = pytest.mark.filterwarnings("ignore:Please use the new API")
backends = torch.backends
NEW_FORM = hasattr(backends, "fp32_precision")
PARENTS = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
KEYS = [(library, op) for library in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]

SETTINGS = {
    "default": [],
    "high": [lambda: torch.set_float32_matmul_precision("high")],
    "medium": [lambda: torch.set_float32_matmul_precision("medium")],
    "allow_tf32": [lambda: setattr(backends.cuda.matmul, "allow_tf32", True)],
}
if NEW_FORM:
    SETTINGS |= {
        "generic": [lambda: put(("generic", "all"), "tf32")],
        "library": [lambda: put(("mkldnn", "all"), "bf16"), lambda: put(("cuda", "all"), "tf32")],
        "own": [lambda: put(("cuda", "matmul"), "tf32"), lambda: put(("mkldnn", "conv"), "bf16")],
    }
    SETTINGS["both forms"] = SETTINGS["allow_tf32"] + SETTINGS["generic"]
    SETTINGS["at odds"] = [*SETTINGS["medium"], lambda: put(("cuda", "matmul"), "ieee")]


def put(key, value):
    torch._C._set_fp32_precision_setter(*key, value)


def readings():
    """Every setting in both forms. An old one raises while the two disagree."""
    found = {key: torch._C._get_fp32_precision_getter(*key) for key in (PARENTS + KEYS) * NEW_FORM}
    for name, read in {
        "precision": torch.get_float32_matmul_precision,
        "cublas": lambda: backends.cuda.matmul.allow_tf32,
        "cudnn": lambda: backends.cudnn.allow_tf32,
    }.items():
        with contextlib.suppress(RuntimeError):
            found[name] = read()
    return found


def readings_and_inheritance():
    """Also what each setting would become if the user changed the generic one next."""
    found = [readings()]
    if NEW_FORM:
        put(PARENTS[0], "ieee")
        found.append(readings())
        put(PARENTS[0], found[0][PARENTS[0]])
    return found


@pytest.fixture(params=SETTINGS)
def setting(request):
    for change in SETTINGS[request.param]:
        change()
    yield
    torch.set_float32_matmul_precision("highest")
    for key in [*PARENTS, ("cuda", "matmul"), ("mkldnn", "matmul"), ("mkldnn", "conv")] * NEW_FORM:
        put(key, "none")


def may_round():
    now = readings()
    new = {now.get((library, "matmul")) for library in ("cuda", "mkldnn")}
    return bool(new & {"tf32", "bf16"}) or now.get("precision") != "highest" or now["cublas"]


class Rounding(TorchDispatchMode):
    """Products in bfloat16 whenever any setting allows rounding. Few CPUs have them for real."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        aten = torch.ops.aten
        if func.overloadpacket in (aten.mm, aten.bmm, aten.addmm) and may_round():
            args = (*args[:-2], *(arg.bfloat16().to(arg.dtype) for arg in args[-2:]))
        return func(*args, **(kwargs or {}))


def step_both(modes):
    draws = torch.Generator().manual_seed(0)
    x, grad, weight_grad = (torch.randn(8, 8, generator=draws) for _ in range(3))
    model = nn.Linear(8, 8, bias=False)
    nn.init.zeros_(model.weight)
    kfac, muon = ss.KFAC(model), ss.Muon(model.parameters(), lr=0.1, fused=False)
    output = model(x)
    with modes():
        output.backward(grad)  # K-FAC's hook works here
        model.weight.grad = weight_grad
        kfac.step()
        muon.step()
    return model.weight.detach(), model.weight.grad


@contextlib.contextmanager
def careless():
    with Rounding(), torch.autocast("cpu", torch.bfloat16):
        yield
        assert torch.is_autocast_enabled("cpu")


@pytest.fixture(scope="module")
def exact():
    return step_both(contextlib.nullcontext)


def test_no_setting_reaches_a_step(exact, setting):
    before = readings_and_inheritance()
    assert_identical(step_both(careless), exact)
    assert readings_and_inheritance() == before


def test_the_mode_above_rounds(setting, request):
    x = torch.full((2, 2), 1.001)
    with Rounding():
        product = x @ x
    assert torch.equal(product, x.double().mm(x.double()).float()) == (
        "default" in request.node.name
    )


@pytest.mark.parametrize("cudnn", [False, True])
def test_settings_are_back_after_an_error(setting, cudnn):
    before = readings_and_inheritance()
    with pytest.raises(ZeroDivisionError), tf32.unrounded(cudnn=cudnn):
        assert not may_round()
        assert not cudnn or readings().get(("cuda", "conv"), readings().get("cudnn")) in ("ieee", 0)
        raise ZeroDivisionError
    assert readings_and_inheritance() == before


def test_the_last_thread_to_leave_puts_them_back(setting):
    before, second = readings_and_inheritance(), tf32.unrounded(cudnn=True)
    with tf32.unrounded(cudnn=False):
        thread = threading.Thread(target=second.__enter__)
        thread.start()
        thread.join()
    still_exact = not may_round()
    second.__exit__(None, None, None)
    assert still_exact and readings_and_inheritance() == before


class Whitening(torch.optim.Optimizer):
    """It has products in its first state, as well as in its step."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        for param in self.param_groups[0]["params"]:
            self.state[param]["gram"] = param.detach() @ param.detach().T

    @torch.no_grad()
    def step(self, closure=None):
        for param in self.param_groups[0]["params"]:
            param.sub_(self.state[param]["gram"] @ param.grad, alpha=self.param_groups[0]["lr"])


@pytest.mark.parametrize("setting", ["medium"], indirect=True)
def test_no_setting_reaches_a_port_as_it_is_built(setting):
    ours, theirs = (parameters(shapes={"matrix": (4, 5)}) for _ in range(2))
    with careless():
        take_steps(ss.port(Whitening)(ours), range(2))
    torch.set_float32_matmul_precision("highest")
    take_steps(Whitening(theirs), range(2))
    assert_agree(ours, theirs)


@pytest.mark.filterwarnings("error:Dynamo does not know")
def test_kfac_keeps_its_arithmetic_out_of_a_compiled_model():
    products = []

    def record(graph, inputs):
        products.extend(
            node for node in graph.graph.nodes if "mm" in node.name or "matmul" in node.name
        )
        return graph

    model = nn.Linear(2, 2)
    kfac = ss.KFAC(model)
    torch.compile(model, backend=record)(torch.ones(8, 2)).sum().backward()
    kfac.step()
    assert not products
