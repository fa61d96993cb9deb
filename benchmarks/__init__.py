"""torchreparam beside eager torch, `torch.compile` and `jax.jit`.

`python -m benchmarks` times the workloads, and `benchmarks.chart` draws them. `benchmarks.cliffs`
sweeps sizes, dtypes and layouts. `benchmarks.limits` measures memory and the build.

To add a workload, write one function in its family's file and list it in that file's
`WORKLOADS`. A new family's list joins the others in `cli.py`.
"""

THREADS = 2
