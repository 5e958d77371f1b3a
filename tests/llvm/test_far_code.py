import subprocess
import sys

import pytest

# Small holes near the first function take the second one's constants, and its code lands past the large array.
PROGRAM = """
import mmap
from lanewise import llvm
from lanewise.llvm import jit

first = llvm.define("first", llvm.u32, [llvm.u32], lambda x: x + 1)
jit.native(first)
filler = [mmap.mmap(-1, 8192) for _ in range(2000)]
pages = [mmap.mmap(-1, 4096) for _ in range(2000)]
large = mmap.mmap(-1, 3 << 30)
for page in pages[::2]:
    page.close()

def body(x):
    for _ in range(900):
        x = x * x + (llvm.constant_table(bytes(range(64))) + (x & 31)).load(llvm.u8).to(llvm.u32)
    return llvm.invoke(first, x)

expected = 1
for _ in range(900):
    expected = (expected * expected + (expected & 31)) % 2**32
assert jit.native(llvm.define("second", llvm.u32, [llvm.u32], body))(1) == expected + 1
"""


@pytest.mark.skipif(sys.platform != "linux", reason="relies on how Linux places mappings")
def test_code_on_both_sides_of_a_large_array(tmp_path, monkeypatch):
    monkeypatch.setenv("LANEWISE_CACHE", str(tmp_path))
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
