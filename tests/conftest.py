import gc
import os
import threading
from pathlib import Path

import hypothesis
import jax
import jaxlib
import pytest

hypothesis.settings.register_profile(
    "quick", derandomize=True, deadline=None, max_examples=10, database=None
)
hypothesis.settings.load_profile("quick")
# The tests' programs are tiny, so compiling them takes longer than running them.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_traceback_in_locations_limit", 0)
os.environ["FLAX_PROFILE"] = "false"  # Naming each layer's operations slows tracing down.
gc.set_threshold(50_000)  # Tracing makes many objects, and few of them are garbage.
if jaxlib.__version__.startswith("0.10."):  # These halve that time; later releases lack some.
    os.environ["XLA_FLAGS"] = (
        "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1 "
        f"--xla_cpu_experimental_ynn_fusion_type= {os.getenv('XLA_FLAGS', '')}"
    )
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # For the processes that tests start.
# Workers share the cores, so their idle threads must not spin. Only later processes read these.
os.environ |= {"OPENBLAS_NUM_THREADS": "1", "OMP_WAIT_POLICY": "passive"}
# This is for speed alone. CPython maps or unmaps 16 kB whenever its stack crosses the end of such a
# block, which tracing does thousands of times a second. A large frame gets a block with room for
# all deeper frames, so this enlarges those of the functions that run each test and each thread.
for outer in (pytest.CallInfo.from_call.__func__, threading.Thread.run):
    outer.__code__ = outer.__code__.replace(co_stacksize=2**16)
# An experiment would turn this on for all later tests, whose many tiny programs it slows down.
jax.config.update("jax_enable_compilation_cache", False)
# Accelerators would otherwise round products far more coarsely than the tests allow.
jax.config.update("jax_default_matmul_precision", "highest")
jax.config.update("jax_num_cpu_devices", 3)


def pytest_sessionfinish():
    gc.freeze()  # pytest would search all objects several times before it exits.


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("METADECONF_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def forget_compiled_programs():
    """Tests share their programs, but many kept programs slow a process and fill its memory.

    The process's memory maps show how many there are. Linux allows 65,530, and at 8,000 the
    programs take about 2 GB.
    """
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 8000:
        jax.clear_caches()


class IsolatingMonkeyPatch(pytest.MonkeyPatch):
    """A `MonkeyPatch` after whose first patch of code new learners share no compiled programs.

    Patched code must be traced anew, and must leave no program behind for an equal learner. So
    build the learner after the patch. Changes of directory or environment leave sharing on.
    """

    def setattr(self, *arguments, **options):
        self._stop_sharing()
        super().setattr(*arguments, **options)

    def delattr(self, *arguments, **options):
        self._stop_sharing()
        super().delattr(*arguments, **options)

    def setitem(self, mapping, name, value):
        if mapping is not os.environ:
            self._stop_sharing()
        super().setitem(mapping, name, value)

    def delitem(self, mapping, name, raising=True):
        if mapping is not os.environ:
            self._stop_sharing()
        super().delitem(mapping, name, raising)

    def _stop_sharing(self):
        super().setattr("metadeconf.base.learner.comparable", lambda _: object())


@pytest.fixture
def monkeypatch():
    with IsolatingMonkeyPatch.context() as patch:
        yield patch


@pytest.fixture
def optimising():
    """Compiles as for a user. Thousands of training steps repay the longer compilation."""
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", True)


@pytest.fixture
def float64():
    with jax.enable_x64():
        yield


@pytest.fixture(scope="session")
def real_data():
    """Gives the path of a file of real data, or skips the test."""

    def find(name):
        path = Path(os.environ.get("METADECONF_DATA", "")) / name
        if "METADECONF_DATA" not in os.environ or not path.exists():
            pytest.skip(f"needs the real data in $METADECONF_DATA/{name}")
        return path

    return find


@pytest.fixture(scope="session")
def omniglot_folder(real_data):
    return real_data("omniglot/images_background.zip").parent


@pytest.fixture
def small_pretraining_batches():
    """Shrinks pretraining's batches. Shapes are part of a program's key, so sharing stays on."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("metadeconf.data.pretraining._BATCH", 4)
        yield
