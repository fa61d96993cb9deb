"""Stand-ins for a CUDA toolkit, for the tests of the build."""

from torchreparam._runtime._build import cards, cuda, parts, verdict

WRONG = f"print('It is wrong.'); sys.exit({verdict.WRONG})"


def fake_nvcc(folder, version, home=None):
    """With `home`, it is a wrapper for a toolkit that lies there."""
    (folder / "bin").mkdir(parents=True)
    program = folder / "bin" / "nvcc"
    program.write_text(
        "#!/bin/sh\n"
        '[ "$1" = --list-gpu-arch ] && exec echo compute_75 compute_80 compute_90 compute_100\n'
        f"echo 'Cuda compilation tools, V{version}'\n"
        f"echo '#$ _HERE_={(home or folder) / 'bin'}' >&2\n"
    )
    program.chmod(0o755)
    return folder


def recipe_for(capabilities=None, part="core"):
    return cuda.with_toolkit(parts.recipe(part), cards.targets_for(capabilities or cards.present()))
