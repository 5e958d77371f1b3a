"""Whole programs that believe they have a GPU. Redirecting "cuda" lasts for a process, so each has its own."""

import subprocess
import sys
from textwrap import dedent

import pytest

LIBRARY = """
import torch, triton, triton.language as tl

@triton.jit
def double_kernel(x, out, n):
    index = tl.arange(0, 64)
    tl.store(out + index, 2 * tl.load(x + index, index < n), index < n)

def double(x, n=None):
    assert x.is_cuda and x.device == torch.device("cuda:0")
    out = torch.empty(x.shape, device="cuda")
    double_kernel[(1,)](x.contiguous(), out, n or x.numel())
    return out
"""

SCRIPT = """
import multiprocessing, sys, threading
from concurrent.futures import ThreadPoolExecutor
import torch, triton
from library import double, double_kernel

class Double(torch.autograd.Function):
    forward = staticmethod(lambda context, x: double(x))
    backward = staticmethod(lambda context, gradient: double(gradient))

def work():
    return double(torch.ones(3, device="cuda")).tolist(), torch.cuda.get_device_properties(0).gcnArchName

if __name__ == "__main__":
    assert torch.cuda.is_available() and torch.version.hip and torch.cuda.get_device_capability() == (9, 5)
    host = torch.zeros(4)
    moved = host.cuda()
    double_kernel[(1,)](torch.ones(4).to("cuda"), moved.to(moved.device), 4)
    assert moved.tolist() == [2] * 4 and not host.any() and not host.is_cuda  # only a real move copies
    moved.cpu().zero_()
    assert moved.all() and not moved.cpu().is_cuda and (moved + 1)[1:].is_cuda and host.to(moved).is_cuda
    assert torch.as_tensor(host, device="cuda").is_cuda and not host.is_cuda
    assert torch.randn(2, device=0, generator=torch.Generator(device="cuda").manual_seed(1)).is_cuda
    torch.save(host, "host.pt")
    assert torch.load("host.pt", map_location="cuda").is_cuda and not torch.load("host.pt").is_cuda
    assert not torch.empty(2, pin_memory=True).is_cuda
    with torch.device("cuda"), torch.cuda.device(0), torch.cuda.stream(torch.cuda.Stream()):
        assert torch.ones(1).is_cuda

    layer = torch.nn.Linear(3, 2).to("cuda")
    optimizer = torch.optim.SGD(layer.parameters(), lr=1)
    Double.apply(layer(torch.ones(3).cuda())).sum().backward()
    optimizer.step()
    torch.testing.assert_close(layer.bias.grad, torch.full((2,), 2.0, device="cuda"))
    with torch.autocast("cuda"):
        assert layer(torch.ones(3).cuda()).dtype is torch.float16

    rows, bias = torch.randn(4000, 2, device="cuda").half(), torch.zeros(2, device="cuda").half().requires_grad_()
    torch.nn.functional.layer_norm(rows, (2,), rows[0], bias).sum().backward()
    assert bias.grad.tolist() == [4000, 4000]  # summed in f16, it would stop at 2048
    assert (rows.T @ rows).dtype is torch.float16 and (rows.T @ rows).is_cuda

    assert triton.testing.do_bench(work, warmup=1, rep=1) > 0
    with ThreadPoolExecutor() as threads, multiprocessing.get_context("spawn").Pool(1) as processes:
        assert threads.submit(work).result() == processes.apply(work) == ([2, 2, 2], "gfx950")
    torch.set_default_device("cuda")
    assert torch.ones(1).is_cuda and not torch.ones(1, device="cpu").is_cuda
    print(sys.argv[1:])
    sys.exit(7)
"""

LIBRARY_CALLS = """
import pytest, torch, lanewise as lw
from torch.nn.attention import SDPBackend, sdpa_kernel
from library import double

def ones(*shape, dtype=None):
    return torch.ones(shape, device="cuda", dtype=dtype)

@pytest.mark.parametrize("device_types", [None, "cuda"])
def test_custom_op(device_types):
    @torch.library.custom_op(f"own::double_{device_types}", mutates_args=(), device_types=device_types)
    def operator(x: torch.Tensor) -> torch.Tensor:
        assert x.to("cuda") is x
        return double(x)

    operator.register_autograd(lambda context, gradient: operator(gradient))
    x = ones(3).requires_grad_()
    operator(x).sum().backward()
    assert x.grad.tolist() == [2] * 3
    operator.register_kernel("cpu")(lambda x: x - 1)
    assert operator(x).tolist() == [2] * 3 and operator(x).is_cuda and operator(x.cpu()).tolist() == [0] * 3

def test_library():
    library = torch.library.Library("other", "FRAGMENT")
    library.define("double(Tensor x) -> Tensor")
    library.impl("double", lambda x: x - 1, "CompositeExplicitAutograd")
    library.impl("double", double, "CUDA")
    assert [torch.ops.other.double(x).item() for x in (ones(1), torch.ones(1))] == [2, 0]

def test_autocast():
    class Widen(torch.autograd.Function):
        forward = staticmethod(torch.amp.custom_fwd(lambda _, x: x, device_type="cuda", cast_inputs=torch.float32))

    assert not torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") is torch.float16
    with torch.autocast("cuda", torch.bfloat16):
        assert torch.is_autocast_enabled() and torch.get_autocast_dtype("cuda") is torch.bfloat16
        assert Widen.apply(ones(1).half()).dtype is torch.float32

def test_operators_that_only_a_gpu_has():
    row, out = ones(1, 2049, dtype=torch.float16), ones(1, 1)
    assert torch.mm(row, row.T, out_dtype=torch.float32).item() == 2049
    assert torch.bmm(row[None], row.T[None], torch.float32).item() == 2049
    assert torch.addmm(out, row, row.T, out_dtype=torch.float32, out=out) is out and out.item() == 2050
    assert torch.histc(ones(3, dtype=torch.int32), 2, 0, 1).tolist() == [0, 3]
    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        assert torch.nn.functional.scaled_dot_product_attention(*[ones(1, 1, 2, 8)] * 3).is_cuda

def test_long_rows_are_summed_accurately():
    gradients = []
    for dtype in (torch.float32, torch.float64):
        x = torch.linspace(-3, 3, 32000, device="cuda").to(dtype).requires_grad_()
        torch.nn.functional.cross_entropy(x, torch.tensor(7, device="cuda"), label_smoothing=0.2).backward()
        gradients.append(x.grad[-1].item())
    assert gradients[0] == pytest.approx(gradients[1], rel=1e-6, abs=0)

def test_queries(capfd):
    assert torch.accelerator.is_available() and torch.accelerator.current_accelerator().type == "cuda"
    assert torch.get_device_module() is torch.cuda and torch.cuda.get_arch_list() == ["gfx942"]
    assert torch.Generator("cuda").device.type == "cuda" and isinstance(torch.default_generator, torch.Generator)
    assert torch.cuda.memory.max_memory_allocated() == torch.cuda.memory_stats()["allocated_bytes.all.peak"] == 0
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]):
        ones(1)
    assert "Failed" not in capfd.readouterr().err

def test_compile():
    compiled = torch.compile(double)
    with pytest.raises(lw.Error, match=r"cannot torch.compile double.*TORCH_COMPILE_DISABLE=1"):
        compiled(ones(3))
    with torch._dynamo.config.patch(disable=True):
        assert compiled(ones(3)).tolist() == [2] * 3
"""

SUITE = """
import pytest, torch, triton
from library import double

def arch():
    return triton.runtime.driver.active.get_current_target().arch

@pytest.fixture(scope="session")
def prepared_on():
    return arch()

@pytest.mark.parametrize("n", [3, 40])
def test_double(n, prepared_on, lanewise_target):
    assert double(torch.ones(n, device="cuda")).tolist() == [2] * n
    assert prepared_on == arch() == lanewise_target

def test_overrun():
    double(torch.ones(3, device="cuda"), 40)
"""


@pytest.fixture
def python(tmp_path):
    def run(*arguments, **files):
        for name, text in {"library": LIBRARY, **files}.items():
            (tmp_path / f"{name}.py").write_text(dedent(text))
        return subprocess.run([sys.executable, *arguments], cwd=tmp_path, capture_output=True, text=True, timeout=600)

    return run


def test_run_a_script_that_says_cuda(python):
    result = python("-m", "lanewise", "run", "--target", "MI350X", "script.py", "a b", "--target", "-h", script=SCRIPT)
    assert (result.returncode, result.stdout) == (7, "['a b', '--target', '-h']\n"), result.stderr


def test_what_libraries_ask_of_cuda(python):
    result = python("-m", "pytest", "--lanewise", "gfx942", test_it=LIBRARY_CALLS)
    assert "8 passed" in result.stdout, result.stdout + result.stderr


def test_a_fault_shows_the_scripts_traceback(python):
    script = "from library import *\ndouble(torch.ones(3, device='cuda'), 40)"
    result = python("-m", "lanewise", "run", "-m", "script", script=script)
    assert result.returncode == 1
    assert 'script.py", line 2' in result.stderr
    assert "past the end of argument 0 (x)" in result.stderr
    assert "click" not in result.stderr


def test_a_missing_script(python):
    result = python("-m", "lanewise", "run", "absent.py")
    assert result.returncode == 2
    assert "there is no file 'absent.py'" in result.stderr


@pytest.mark.parametrize("workers", [(), ("-n", "1")])
def test_pytest_runs_each_test_on_each_target(python, workers):
    conftest = "import torch; assert torch.cuda.is_available()"
    result = python("-m", "pytest", "--lanewise", "gfx942, RDNA4", "-rA", *workers, test_it=SUITE, conftest=conftest)
    assert "2 failed, 4 passed" in result.stdout, result.stdout + result.stderr
    assert "checks: bounds, hazard, race, uninitialized, wait" in result.stdout
    assert "PASSED test_it.py::test_double[40-gfx1201]" in result.stdout
    assert "FAILED test_it.py::test_overrun[gfx942]" in result.stdout


def test_pytest_refuses_an_unknown_target(python):
    result = python("-m", "pytest", "--lanewise", "gfx942,h100")
    assert result.returncode == pytest.ExitCode.USAGE_ERROR
    assert "unknown target 'h100'" in result.stderr


def test_the_entry_points_are_inert_until_asked_for(python):
    suite = """
        import sys

        def test_nothing_is_loaded():
            assert not {"torch", "triton", "numpy", "llvmlite"} & set(sys.modules)
            import triton
            assert not triton.backends.backends["lanewise"].driver.is_active()
            assert not {"torch", "llvmlite"} & set(sys.modules)
    """
    result = python("-m", "pytest", test_it=suite)
    assert "1 passed" in result.stdout, result.stdout
