"""`torch.compile(fullgraph=True)`, which raises at any graph break."""

import pytest
import torch
from programs import PROGRAMS, example, results

every_program = pytest.mark.parametrize("name", PROGRAMS)


@pytest.fixture(autouse=True)
def fresh_compiler(native):
    torch.compiler.reset()


@every_program
@pytest.mark.parametrize("dynamic", [False, True])
def test_one_graph_gives_eagers_draws_and_gradients(name, dynamic):
    program = PROGRAMS[name]().double()
    compiled = torch.compile(program, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    for rows in (5, 7) if dynamic else (5,):
        x = example(rows)
        with torch.compiler.set_stance("default" if rows == 5 else "fail_on_recompile"):
            torch.testing.assert_close(results(compiled, program, x), results(program, program, x))
