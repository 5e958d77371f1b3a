from functools import cache

import pytest

from tests.support import run_tool

SOURCE = """\
#define GLOBAL __attribute__((global))
#define DEVICE __attribute__((device))
DEVICE int table[4] = {1, 2, 3, 4};
namespace state { DEVICE float zeros[100]; }
DEVICE __attribute__((noinline)) int first(int x) { return x + table[x & 3]; }
DEVICE __attribute__((noinline)) int second(int x) { return x * 3; }
DEVICE int (*choices[2])(int) = {first, second};
namespace ns {
template <class T, int N> GLOBAL void pick(T *p) { p[0] = choices[int(p[1]) & 1](N) + state::zeros[3]; }
template GLOBAL void pick<int, 3>(int *);
template GLOBAL void pick<float, -1>(float *);
}
extern "C" GLOBAL void plain(int *p, short value) { p[0] = value; }
"""


@pytest.fixture(scope="session")
def hip(tmp_path_factory):
    """Compiles HIP source with the given flags and returns the output's path."""

    @cache
    def compile_hip(*flags, source=SOURCE):
        folder = tmp_path_factory.mktemp("hip")
        (folder / "k.hip").write_text(source)
        run_tool("clang", "-x", "hip", "-nogpuinc", "-nogpulib", "-O2", *flags, folder / "k.hip", "-o", folder / "out")
        return folder / "out"

    return compile_hip


@pytest.fixture(scope="session")
def relocatable(hip):
    """The unlinked object of the source above, with line tables."""

    def assemble(target):
        text = hip(f"--offload-arch={target}", "--cuda-device-only", "-g", "-S").read_bytes()
        return run_tool("llvm-mc", "-triple=amdgcn-amd-amdhsa", f"-mcpu={target}", "-filetype=obj", stdin=text)

    return cache(assemble)
