"""The GPU benchmark runs and reports. Nothing here depends on how long anything takes."""

import torch

from benchmarks import gpu


def test_every_workload_reaches_the_table(device, capsys, monkeypatch):
    torch.set_default_device(None)
    monkeypatch.setattr(gpu, "SMALL", gpu.SMALL[:3])  # torch's own counts make millions of draws
    gpu.main(["--device", device, "--shrink", "8192", "--rounds", "1", "--peers", "eager"])
    table = {line.split()[0]: line.split() for line in capsys.readouterr().out.splitlines() if line}
    for workload in gpu.LARGE:
        assert table[workload.contest.__name__][-1].endswith("%")
    for make in gpu.SMALL:
        assert table[make.__name__][-3].endswith("x")
