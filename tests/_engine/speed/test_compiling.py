"""Programs with their own compiler options, which the rest of the suite turns off."""

import chex
import jax
import pytest
from helpers import KEY, make_episodes

import metadeconf as md
from metadeconf._engine.speed import compiling
from metadeconf._engine.speed.compiling import CompileEffort, Program

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="The options are a CPU's.")


@pytest.mark.parametrize("effort", CompileEffort)
def test_a_program_with_options_also_runs_inside_any_transform(optimising, effort):
    cube = Program(lambda x: x**3, effort)
    assert compiling.compiler_options(effort)
    assert cube(2.0) == jax.jit(cube)(2.0) == jax.lax.map(cube, jax.numpy.full(1, 2.0)) == 8
    assert jax.grad(cube)(2.0) == 12
    assert jax.vmap(cube)(jax.numpy.arange(3)).tolist() == [0, 1, 8]
    with jax.disable_jit():
        assert cube(2.0) == 8


def test_an_option_that_this_xla_lacks_is_left_out(optimising):
    class Later:
        value = (("xla_backend_optimization_level", 1), ("xla_cpu_no_such_option", True))

    assert compiling.compiler_options(Later) == {"xla_backend_optimization_level": 1}


def test_the_options_do_not_change_a_step(optimising):
    learner, episodes = md.learner(md.models.mlp((4,)), md.regression()), make_episodes()
    given = (learner, md.init(learner, KEY, episodes), KEY, episodes)
    plain = jax.jit(md.meta_step, static_argnums=0)
    with_options = Program(md.meta_step, CompileEffort.SIDE_BY_SIDE, static_argnums=0)
    chex.assert_trees_all_close(with_options(*given), plain(*given), atol=1e-6)


def test_a_gpu_gets_its_own_options_unless_the_user_has_set_them(optimising, monkeypatch):
    graphs, triton = "xla_gpu_enable_command_buffer", "xla_gpu_enable_triton_gemm"
    assert not {graphs, triton} & compiling.compiler_options(CompileEffort.LOOP).keys()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    options = compiling.compiler_options(CompileEffort.LOOP)
    assert "WHILE" in options[graphs].split(",")
    assert "xla_backend_optimization_level" not in options
    monkeypatch.setenv("XLA_FLAGS", f"--{triton}=true")
    assert options.keys() - compiling.compiler_options(CompileEffort.LOOP).keys() == {triton}
